"""The server's program beside its sites, with no network: for a simulation, or one site alone."""
