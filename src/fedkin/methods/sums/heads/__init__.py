"""The parts of the methods that fit a linear head on frozen features."""
