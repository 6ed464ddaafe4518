"""Jobs that hang or are slow: who waits for whom, what to report, and when to end them."""
