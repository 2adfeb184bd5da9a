"""The parts of the heads for several labels an example."""
