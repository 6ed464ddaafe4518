"""Which host fills which slot of the mesh. No I/O, clock or randomness."""
