"""How a command gets from a host's prefix into an environment."""
