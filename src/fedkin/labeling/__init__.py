"""The labeling page of `fedkin review`."""
