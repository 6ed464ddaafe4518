"""What goes between agents: copies, fetched blocks, standings and compiled files."""
