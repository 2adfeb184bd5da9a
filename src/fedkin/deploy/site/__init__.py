"""A real site, whichever transport carries its bytes."""
