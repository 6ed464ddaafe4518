"""The agent's decisions, with no I/O, clock or randomness. `machine.AgentCore` is the way in."""
