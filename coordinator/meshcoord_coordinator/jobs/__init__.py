"""The shell around the core: it runs each job with a clock, a store and its agents' streams."""
