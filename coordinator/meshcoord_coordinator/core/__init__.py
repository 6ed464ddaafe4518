"""The decisions, with no I/O, clock or randomness. `machine.advance` is the way in."""
