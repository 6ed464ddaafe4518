"""Rules that the agent, the coordinator and the client must all apply alike."""
