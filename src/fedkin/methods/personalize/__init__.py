"""The methods that give each site its own model by gradient steps."""
