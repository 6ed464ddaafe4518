"""`--snapshots` and the callbacks: all that we do in a loop that belongs to a library."""
