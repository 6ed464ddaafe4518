"""What an agent has heard of its run. A coordinator whose store is behind catches up from this."""

from __future__ import annotations

from zlib import crc32

from meshcoord_protocol.agent import Halt, KnownState, Order, Prepare, Start, Wait, Welcome
from meshcoord_protocol.job import Assignment, Decided


class RunMemory:
    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self.started: Assignment | None = None
        self._term = 0
        self._generation = 0

    @property
    def known(self) -> KnownState:
        is_current = self.started and self.started.generation == self._generation
        assignment = self.started if is_current else None
        checksums = tuple(map(crc32, self.values.values()))
        return KnownState(self._term, self._generation, assignment, tuple(self.values), checksums)

    def hear(self, order: Order) -> None:
        match order:
            case Welcome(term=term):
                self._term = term
            case Decided(name, value) if value is not None:
                self.values[name] = value
            case Wait() | Prepare() | Halt():
                self._generation = max(self._generation, order.generation)
            case Start(assignment):
                self._generation = max(self._generation, assignment.generation)
