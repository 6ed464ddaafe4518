"""Which snapshot goes to disk as a job ends, and who writes each part.

The coordinator decides that. Agents that have lost it come to the same answer among themselves.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from meshcoord_protocol.snapshots import PartId, SnapshotId

# The host ranks of the parts that each host writes.
Writers = dict[str, tuple[int, ...]]


def choose_writers(
    held: Mapping[str, Iterable[PartId]], host_ranks: Mapping[str, int]
) -> tuple[SnapshotId, Writers] | None:
    """For the newest snapshot that is whole. A host writes its own slot's part, if it can."""
    holders: dict[PartId, list[str]] = defaultdict(list)
    for host, parts in held.items():
        for part in parts:
            holders[part].append(host)
    for first in sorted((part for part in holders if not part.host_rank), reverse=True):
        all_parts = [PartId(first.snapshot, n, first.hosts) for n in range(first.hosts)]
        if all(part in holders for part in all_parts):
            writers: Writers = {}
            for number, part in enumerate(all_parts):
                *_, host = min(
                    (host_ranks.get(each) != number, len(writers.get(each, ())), each)
                    for each in holders[part]
                )
                writers[host] = (*writers.get(host, ()), number)
            return first.snapshot, writers
    return None
