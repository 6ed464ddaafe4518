"""`launch()`, and the script that its workers run."""
