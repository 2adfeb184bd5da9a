"""The server of a run with real sites, whichever transport carries its bytes."""
