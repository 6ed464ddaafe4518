"""`--check` and `--health-check` on one host."""
