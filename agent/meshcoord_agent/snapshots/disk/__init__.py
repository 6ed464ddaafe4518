"""Snapshots in the folder of --snapshot-dir."""
