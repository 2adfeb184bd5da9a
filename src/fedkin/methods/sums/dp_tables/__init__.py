"""The parts of `dp-blend`."""
