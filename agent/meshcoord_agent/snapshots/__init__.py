"""The snapshots that this host holds for the run. `host.py` is what the rest of the agent uses."""
