"""The I/O of running workers: their processes, sockets, step counters and stacks."""
