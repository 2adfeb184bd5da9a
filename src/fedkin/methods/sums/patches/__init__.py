"""Methods that read the grid of patches behind an encoder's pooled features."""
