"""A job's status and verdict, as JSON and as text."""
