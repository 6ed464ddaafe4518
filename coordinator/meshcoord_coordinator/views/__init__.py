"""A job's state as operators see it. No I/O, clock or randomness."""
