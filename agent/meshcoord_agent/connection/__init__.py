"""The agent's connection to its coordinator."""
