"""The agent's decisions, with no I/O, clock or randomness."""
