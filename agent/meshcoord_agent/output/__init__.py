"""The workers' output and the agent's own, on the console and in log files."""
