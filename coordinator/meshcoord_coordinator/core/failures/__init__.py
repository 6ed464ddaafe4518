"""How a generation ends, and who is blamed."""
