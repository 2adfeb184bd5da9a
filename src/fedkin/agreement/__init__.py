"""How the server and the sites agree on classes and inputs before round 1."""
