"""Which of a host's ranks writes a piece that several of them have.

Nothing tells us that two ranks' tensors are replicas, and nothing is assumed. Each rank gives a
fingerprint of its piece at every snapshot. Ranks whose pieces were equal last time rely on one of
them to write it. If they have come to differ, each writes its own from then on. A rank waits only a
moment for that writer's fingerprint, so one that comes late and differs costs that snapshot.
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
        # By local rank and key.
        self._fingerprints: dict[int, dict[int, int]] = {}
        self._writers: dict[Holding, int] = {}
        # The ranks that have each key and fingerprint, in the order in which they came.
        self._having: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._sizes: dict[int, int] = {}

    def offer(self, rank: int, share: Share) -> None:
        self._fingerprints[rank] = dict(zip(share.keys, share.fingerprints, strict=True))
        self._sizes |= zip(share.keys, share.sizes, strict=True)

    def awaits_writers(self, rank: int) -> bool:
        """Whether a rank that this one expects to rely on has yet to make its offer."""
        writers = {self._expected.get((rank, key), rank) for key in self._fingerprints[rank]}
        return not writers <= self._fingerprints.keys()

    def answer(self, rank: int) -> Shared:
        ours = self._fingerprints[rank]
        for key, fingerprint in ours.items():
            self._writers[rank, key] = self._writer(rank, key, fingerprint)
            if (rank, key) not in self._unshared:
                self._having[key, fingerprint].append(rank)
        unshared = tuple(key for key in ours if (rank, key) in self._unshared)
        return Shared(tuple(self._writers[rank, key] for key in ours), unshared)

    def _writer(self, rank: int, key: int, fingerprint: int) -> int:
        if (rank, key) in self._unshared:
            return rank
        if (expected := self._expected.get((rank, key))) is not None:
            theirs = self._fingerprints.get(expected)
            return expected if theirs is None or theirs.get(key) == fingerprint else rank
        earlier = self._having.get((key, fingerprint))
        return self._writers[earlier[0], key] if earlier else rank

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
        return -self._sizes[key], key, min(having)
