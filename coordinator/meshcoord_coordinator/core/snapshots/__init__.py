"""The coordinator's share of snapshots: where copies go, and which step is restored."""
