"""Real sites on separate machines. Only `flare` and `https` know how messages travel."""
