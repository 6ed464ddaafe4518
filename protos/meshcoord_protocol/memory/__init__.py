"""Memory that an agent shares with its workers."""
