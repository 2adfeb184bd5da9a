"""The methods that solve for a model from sums over the sites."""
