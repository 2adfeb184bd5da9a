"""The parts of `head`, `head-blend` and `dp-linear`, which fit a linear head on frozen features."""
