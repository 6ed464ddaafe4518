"""This host's side of the network."""
