"""The messages, and the few things that coordinator, agent and client must agree on."""
