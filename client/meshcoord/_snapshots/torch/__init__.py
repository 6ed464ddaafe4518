"""All that snapshots know of torch, and of the libraries that are built on it."""
