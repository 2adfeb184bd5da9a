"""The release. All parties of a run must have the same."""

VERSION = "0.3.0"
