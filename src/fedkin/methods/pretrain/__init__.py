"""The methods that learn one encoder without labels."""
