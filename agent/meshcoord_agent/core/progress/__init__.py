"""How the workers get on: their steps, their waits, and the time of their own work."""
