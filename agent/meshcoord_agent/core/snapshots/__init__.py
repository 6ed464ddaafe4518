"""What a host decides about snapshots. The package `snapshots` moves their bytes."""
