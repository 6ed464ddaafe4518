"""Testing hosts and their links before they are used."""
