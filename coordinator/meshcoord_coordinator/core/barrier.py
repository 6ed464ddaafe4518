"""The barriers of one generation.

Every rank takes part in every barrier, so one is open at a time and they can be counted. It ends
when all ranks have arrived, when one has waited long enough, or when it can no longer be passed.
"""

from __future__ import annotations

from collections import Counter

from meshcoord_protocol.agent import Arrival, BarrierResult, BarrierStatus
from meshcoord_protocol.job import BarrierFailure, Variant
from meshcoord_protocol.text import listed, named_ranks

_MOST_RANKS = 1024
_MOST_VARIANTS = 64


class Barrier:
    def __init__(self, generation: int = 0, world_size: int = 0) -> None:
        self.latest = BarrierResult(generation, ended=0, passed=0)
        # The decided value that the last barrier to be passed carried, if any.
        self.to_store: dict[str, bytes] = {}
        self._world_size = world_size
        self._hosts: dict[str, BarrierStatus] = {}
        self._arrived: Counter[str] = Counter()
        self._exited: set[int] = set()

    def update(self, host: str, status: BarrierStatus) -> bool:
        """Take a host's status. True if `latest` has changed, and every host should be told."""
        before = self.latest
        self._exited.update(status.exited)
        if status.ended > before.ended:
            # The coordinator before us ended this one, and perhaps told only some hosts.
            self._begin_next(
                BarrierResult(before.generation, status.ended, status.passed, (), status.variants)
            )
        if status.ended == self.latest.ended:
            self._count(host, status)
        self._end_if_decided(expired=any(a.expired for a in status.arrivals), host=host)
        return self.latest is not before

    @property
    def open_names(self) -> list[str]:
        return sorted(self._arrived)

    @property
    def latecomers(self) -> list[int]:
        here = {
            r for status in self._hosts.values() for each in status.arrivals for r in each.ranks
        }
        return [rank for rank in range(self._world_size) if rank not in here]

    def _count(self, host: str, status: BarrierStatus) -> None:
        if earlier := self._hosts.get(host):
            for arrival in earlier.arrivals:
                self._arrived -= Counter({arrival.name: len(arrival.ranks)})
        for arrival in status.arrivals:
            if arrival.ranks:
                self._arrived[arrival.name] += len(arrival.ranks)
        self._hosts[host] = status

    def _end_if_decided(self, expired: bool, host: str) -> None:
        if not self._arrived:
            return
        generation, ended, passed = self.latest.generation, self.latest.ended, self.latest.passed
        everyone_waits = self._arrived.total() == self._world_size
        if everyone_waits and len(self._arrived) == 1:
            arrivals = [arrival for status in self._hosts.values() for arrival in status.arrivals]
            self.to_store = {each.store_as: each.payload for each in arrivals if each.store_as}
            self._begin_next(
                BarrierResult(generation, ended + 1, passed + 1, (), _variants(arrivals))
            )
        elif everyone_waits or self._exited or (expired and host in self._hosts):
            self._begin_next(
                BarrierResult(generation, ended + 1, passed, self._failures(), self.latest.variants)
            )

    def _failures(self) -> tuple[BarrierFailure, ...]:
        waiting: dict[str, set[int]] = {name: set() for name in sorted(self._arrived)}
        expired = set()
        for status in self._hosts.values():
            for arrival in status.arrivals:
                waiting[arrival.name].update(arrival.ranks)
                if arrival.expired:
                    expired.add(arrival.name)
        hopeless = self._exited or self._arrived.total() == self._world_size
        return tuple(
            self._failure(name, waiting) for name in waiting if hopeless or name in expired
        )

    def _failure(self, name: str, waiting: dict[str, set[int]]) -> BarrierFailure:
        missing = [rank for rank in range(self._world_size) if rank not in waiting[name]]
        elsewhere = [f"{named_ranks(r)} at {n!r}" for n, r in waiting.items() if n != name]
        message = f"barrier {name!r} was not reached by {named_ranks(missing)}."
        if self._exited:
            message += f" Already exited: {named_ranks(self._exited)}."
        if elsewhere:
            message += f" Waiting at another barrier: {listed(elsewhere)}."
        return BarrierFailure(name, message, tuple(missing[:_MOST_RANKS]))

    def _begin_next(self, result: BarrierResult) -> None:
        self.latest = result
        self._hosts.clear()
        self._arrived.clear()


def _variants(arrivals: list[Arrival]) -> tuple[Variant, ...]:
    ranks: dict[bytes, list[int]] = {}
    for arrival in arrivals:
        ranks.setdefault(arrival.payload, []).extend(arrival.ranks)
    if list(ranks) == [b""]:
        return ()
    commonest = sorted(ranks, key=lambda payload: (-len(ranks[payload]), min(ranks[payload])))
    # Every host gets this, so where all agree it doesn't list the ranks.
    shown = _MOST_RANKS if len(ranks) > 1 else 1
    return tuple(
        Variant(payload, len(ranks[payload]), tuple(sorted(ranks[payload])[:shown]))
        for payload in commonest[:_MOST_VARIANTS]
    )
