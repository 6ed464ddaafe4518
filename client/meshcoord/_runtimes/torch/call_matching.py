"""Ranks meet in the store before they make a group, so a mismatch is an error and not a hang.

Each rank posts the call that it is in, and counts itself in under that call's key. The last to
arrive posts the outcome. If that takes a while, the first to arrive follows who waits for whom: a
circle, or a rank that has closed its session, means that the wait can never end.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from meshcoord_protocol.errors import BarrierTimeout, UsageError
from meshcoord_protocol.text import listed, named_ranks

if TYPE_CHECKING:
    from torch.distributed import Store

_MET = "met"
_LOOK_EVERY_SECONDS = 0.5
_WARN_AFTER_SECONDS = 30.0


class _Call(NamedTuple):
    key: str
    text: str
    # None for every rank.
    ranks: list[int] | None
    closed: bool = False


class CallMatcher:
    def __init__(self, store: Store, rank: int, world_size: int) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._made: Counter[str] = Counter()
        self._latest = _Call("", "no call", [])

    def meet(self, text: str, ranks: list[int] | None, timeout: float) -> str:
        """Wait until these ranks have made the same call, and return a name that is its alone."""
        digest = hashlib.sha256(f"{text} {ranks}".encode()).hexdigest()[:16]
        self._made[digest] += 1
        call = _Call(f"{digest}.{self._made[digest]}", text, ranks)
        self._deliver(call)
        if self._rank not in self._members(call):
            return call.key
        arrived = self._store.add(f"arrived/{call.key}", 1)
        if arrived == len(self._members(call)):
            self._settle(call, _MET)
        self._await_outcome(call, timeout, on_watch=arrived == 1)

        kind, _, message = self._store.get(f"outcome/{call.key}").decode().partition(" ")
        if kind == "timeout":
            raise BarrierTimeout(message, self._missing(call, self._calls_of(self._members(call))))
        if kind != _MET:
            raise UsageError(message)
        return call.key

    @contextlib.contextmanager
    def elsewhere(self, text: str) -> Iterator[None]:
        """Show that we are waiting for every rank, in a call that doesn't meet here."""
        before = self._latest
        self._made[text] += 1
        self._deliver(_Call(f"{text}.{self._made[text]}", text, None))
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):
                self._deliver(before)

    def claim(self, thing: str) -> int:
        """The rank that claimed it first."""
        return int(self._store.compare_set(f"claim/{thing}", "", str(self._rank)))

    def abandon(self, why: str) -> None:
        """Make every rank that meets from now on raise this, as the caller is about to."""
        self._store.compare_set("abandoned", "", why)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # Rank 0 may have taken the store with it.
            self._deliver(self._latest._replace(closed=True))

    def _await_outcome(self, call: _Call, timeout: float, on_watch: bool) -> None:
        # Store.wait() logs an error each time that it times out, so we ask again and again.
        started, next_look, warned = time.monotonic(), _LOOK_EVERY_SECONDS, False
        while not self._is_settled(call):
            waited = time.monotonic() - started
            if waited >= timeout:
                self._settle(call, f"timeout after {timeout:g} s, {self._absentees(call)}")
            elif on_watch and waited >= next_look:
                next_look = waited * 1.2 + _LOOK_EVERY_SECONDS
                self._look_for_deadlock(call)
                if waited >= _WARN_AFTER_SECONDS and not warned:
                    warnings.warn(self._absentees(call), stacklevel=2)
                    warned = True
            time.sleep(min(0.0002 + waited / 10, 1.0))

    def _look_for_deadlock(self, call: _Call) -> None:
        if self._store.check(["abandoned"]):
            self._settle(call, "error " + self._store.get("abandoned").decode())
            return
        chain = [call]
        seen: dict[int, _Call] = {}
        while True:
            seen |= (calls := self._calls_of(self._members(chain[-1])))
            missing = [calls[rank] for rank in self._missing(chain[-1], calls)]
            blocked = [other for other in missing if self._is_open(other)]
            if any(other.closed for other in missing) or any(other in chain for other in blocked):
                break
            if not blocked:
                return
            chain.append(blocked[0])
        # What we read may be stale, but no rank can have left a call that is still unsettled.
        if not any(map(self._is_settled, chain)):
            for stuck in chain:
                self._settle(stuck, f"error ranks made different calls: {_sides(seen)}.")

    def _absentees(self, call: _Call) -> str:
        calls = self._calls_of(self._members(call))
        missing = {rank: calls[rank] for rank in self._missing(call, calls)}
        return f"{call.text} still waits for {named_ranks(missing)}. Last calls: {_sides(missing)}."

    def _missing(self, call: _Call, calls: dict[int, _Call]) -> list[int]:
        return [rank for rank, theirs in calls.items() if theirs.key != call.key]

    def _is_open(self, call: _Call) -> bool:
        return bool(call.key) and not call.closed and not self._is_settled(call)

    def _calls_of(self, ranks: Sequence[int]) -> dict[int, _Call]:
        posted = [rank for rank in ranks if self._store.check([f"call/{rank}"])]
        calls = {rank: _Call(*json.loads(self._store.get(f"call/{rank}"))) for rank in posted}
        return {rank: calls.get(rank, _Call("", "none yet", [])) for rank in ranks}

    def _members(self, call: _Call) -> Sequence[int]:
        return range(self._world_size) if call.ranks is None else call.ranks

    def _deliver(self, call: _Call) -> None:
        self._latest = call
        # A rank that is no member waits for no one, so it must not seem to.
        posted = call if self._rank in self._members(call) else call._replace(key="")
        self._store.set(f"call/{self._rank}", json.dumps(posted))

    def _settle(self, call: _Call, outcome: str) -> None:
        self._store.compare_set(f"outcome/{call.key}", "", outcome)

    def _is_settled(self, call: _Call) -> bool:
        return self._store.check([f"outcome/{call.key}"])


def _sides(calls: dict[int, _Call]) -> str:
    by_text: dict[str, list[int]] = {}
    for rank, call in sorted(calls.items()):
        by_text.setdefault(call.text + (", then close()" if call.closed else ""), []).append(rank)
    return listed([f"{named_ranks(ranks)}: {text}" for text, ranks in by_text.items()], "; ")
