"""A head on patches that learns from a few masks, beside a method's head on whole images."""
