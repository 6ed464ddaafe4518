"""What the workers run, and what its source tells of it."""
