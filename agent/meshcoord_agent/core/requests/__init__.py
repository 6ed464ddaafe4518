"""What workers ask of their agent: their briefing, barriers, decided values and restarts."""
