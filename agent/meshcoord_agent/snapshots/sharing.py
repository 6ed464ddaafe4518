"""Which of a host's ranks writes a piece that several of them have.

Nothing tells us that two ranks' tensors are replicas, and nothing is assumed. Each rank gives a
fingerprint of its piece at every snapshot. Ranks whose pieces were equal last time rely on one of
them to write it, without waiting for it. If they turn out to differ, that snapshot is dropped, and
from then on each writes its own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from meshcoord_protocol.snapshots import Share, Shared

# A local rank, and a piece's key.
Holding = tuple[int, int]


class Sharing:
    """For one snapshot."""

    def __init__(self, expected: Mapping[Holding, int], unshared: set[Holding]) -> None:
        """`expected` gives the writers, and `unshared` lasts from one snapshot to the next."""
        self._expected, self._unshared = expected, unshared
        self._writers: dict[Holding, int] = {}
        # The ranks that have each key and fingerprint, in the order in which they came.
        self._having: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._sizes: dict[int, int] = {}

    def on_share(self, rank: int, share: Share) -> Shared:
        for key, fingerprint, size in zip(share.keys, share.fingerprints, share.sizes, strict=True):
            having, self._sizes[key] = self._having[key, fingerprint], size
            if (rank, key) in self._unshared:
                self._writers[rank, key] = rank
                continue
            having.append(rank)
            first_writer = self._writers.get((having[0], key), rank)
            self._writers[rank, key] = self._expected.get((rank, key), first_writer)
        unshared = tuple(key for key in share.keys if (rank, key) in self._unshared)
        return Shared(tuple(self._writers[rank, key] for key in share.keys), unshared)

    def settle(self) -> dict[Holding, int] | None:
        """Once all have written: the next snapshot's writers, or None if this one lacks a piece."""
        expected: dict[Holding, int] = {}
        is_whole, loads = True, Counter[int]()
        for (key, _), having in sorted(self._having.items(), key=self._largest_first):
            writers = {self._writers[rank, key] for rank in having}
            is_written = all(w in having and self._writers[w, key] == w for w in writers)
            is_whole &= is_written
            if is_written and len(having) > 1:
                writer = min(sorted(having), key=lambda rank: loads[rank])
                loads[writer] += self._sizes[key]
                expected |= {(rank, key): writer for rank in having}
            else:
                self._unshared.update((rank, key) for rank in having)
        return expected if is_whole else None

    def _largest_first(self, item: tuple[tuple[int, int], list[int]]) -> tuple[int, int, int]:
        (key, _), having = item
        return -self._sizes[key], key, min(having, default=0)
