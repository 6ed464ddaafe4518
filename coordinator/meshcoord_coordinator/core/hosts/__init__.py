"""Which hosts a job has: who may join, how they come and go, and how they differ."""
