"""Ranks meet in the store before they make a group, so a mismatch is an error and not a hang.

Each rank posts the call that it is in, and counts itself in under that call's key. The last to
arrive posts the outcome. The first to arrive is on watch, and follows who waits for whom: a circle,
or a rank that has closed its session, means that the wait can never end. The others just wait.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from meshcoord._agent_link import AgentLink
from meshcoord_protocol.errors import BarrierTimeout, UsageError
from meshcoord_protocol.text import listed, named_ranks
from meshcoord_protocol.worker import Delegation, Meet, Met

if TYPE_CHECKING:
    from torch.distributed import Store

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_MOST_KEYS = _MOST_MISSING = 1024
_LOOK_EVERY_SECONDS, _LONGEST_PAUSE = 0.5, 0.05
_WARN_AFTER_SECONDS = 30.0


class _Call(NamedTuple):
    key: str
    text: str
    # None for every rank.
    ranks: list[int] | None
    closed: bool = False


class CallMatcher:
    def __init__(self, store: Store, rank: int, world_size: int) -> None:
        self._store: Any = store  # Its type stubs lack some of its methods.
        self._rank = rank
        self._world_size = world_size
        self._made: Counter[str] = Counter()
        self._latest = _Call("", "no call", [])

    def meet(self, text: str, ranks: list[int] | None, timeout: float) -> str:
        """Wait until these ranks have made the same call, and return a name that is its alone."""
        call = self._new_call(text, ranks)
        self._deliver(call)
        if self._rank in self._members(call):
            _raise_for(self._attend(call, 1, timeout))
        return call.key

    def meet_first(self, text: str, gpu: str, timeout: float, agent: AgentLink | None) -> None:
        """Wait until every rank has made the same first call, each with a GPU of its own, if any.

        Under an agent, only one of a host's ranks uses the store.
        """
        self._latest = call = self._new_call(text, None)
        reply = agent.ask(Meet(call.key, gpu)) if agent else None
        if isinstance(reply, Met):
            _raise_for(reply)
            return
        ours = reply if isinstance(reply, Delegation) else Delegation((self._rank,), (gpu,))
        met = Met(f"rank {self._rank}, which met the other hosts for this one, has failed.")
        try:
            met = self._attend_for(ours, call, timeout)
        finally:
            if agent and len(ours.ranks) > 1:
                agent.ask(met)
        _raise_for(met)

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

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # Rank 0 may have taken the store with it.
            self._deliver(self._latest._replace(closed=True))

    def _new_call(self, text: str, ranks: list[int] | None) -> _Call:
        digest = hashlib.sha256(f"{text} {ranks}".encode()).hexdigest()[:16]
        self._made[digest] += 1
        return _Call(f"{digest}.{self._made[digest]}", text, ranks)

    def _attend_for(self, ours: Delegation, call: _Call, timeout: float) -> Met:
        if any(ours.gpus) and (clash := self._claim_gpus(ours)):
            self._store.compare_set("abandoned", "", clash)
            return Met(clash)
        posts = [f"call/{rank}" for rank in ours.ranks]
        self._store.multi_set(posts, [json.dumps(call)] * len(posts))
        if self._store.compare_set("first", "", call.key).decode() != call.key:
            self._store.set("disputed", "")
        return self._attend(call, len(posts), timeout, is_first=True)

    def _claim_gpus(self, ours: Delegation) -> str:
        """What is wrong, if a rank has selected the same GPU as another on this machine."""
        # As in NCCL, ranks whose NCCL_HOSTID differs are on different hosts, and may share one.
        key = f"gpus/{_BOOT_ID.read_text().strip()}/{os.environ.get('NCCL_HOSTID', '')}"
        claims = (f"{rank} {gpu}\n" for rank, gpu in zip(ours.ranks, ours.gpus, strict=True))
        self._store.append(key, "".join(claims))
        holders: dict[str, int] = {}
        for claim in self._store.get(key).decode().splitlines():
            rank, _, gpu = claim.partition(" ")
            if len(both := sorted({holders.setdefault(gpu, int(rank)), int(rank)})) > 1:
                pair = f"ranks {both[0]} and {both[1]}"
                return f"{pair} both selected {gpu}. Each rank needs a GPU of its own."
        return ""

    def _attend(self, call: _Call, ranks: int, timeout: float, is_first: bool = False) -> Met:
        """Count in that many ranks, and wait for the outcome."""
        arrived = self._store.add(f"arrived/{call.key}", ranks)
        if arrived == len(self._members(call)):
            return self._settle(call, Met())
        if arrived == ranks:
            is_settled = self._watch(call, timeout, is_first)
        else:
            is_settled = self._wait(call, timeout)
        if is_settled:
            return _read(self._store.get(f"outcome/{call.key}"))
        why, missing = self._absentees(call)
        met = Met(f"after {timeout:g} s, {why}", timed_out=True, missing=missing[:_MOST_MISSING])
        return self._settle(call, met)

    def _wait(self, call: _Call, timeout: float) -> bool:
        # torch logs an error if this times out, so the rank on watch gets time to be first.
        with contextlib.suppress(RuntimeError):
            self._store.wait([f"outcome/{call.key}"], timedelta(seconds=timeout + 1))
            return True
        return False

    def _watch(self, call: _Call, timeout: float, is_first: bool) -> bool:
        started, next_look, warned = time.monotonic(), _LOOK_EVERY_SECONDS, False
        while not self._is_settled(call):
            if (waited := time.monotonic() - started) >= timeout:
                return False
            if waited >= next_look:
                next_look = waited * 1.2 + _LOOK_EVERY_SECONDS
                if self._store.check(["abandoned"]):
                    self._settle(call, Met(self._store.get("abandoned").decode()))
                elif not is_first or self._store.check(["disputed"]):
                    self._look_for_deadlock(call)
                if waited >= _WARN_AFTER_SECONDS and not warned:
                    warnings.warn(self._absentees(call)[0], stacklevel=2)
                    warned = True
            time.sleep(min(0.0002 + waited / 10, _LONGEST_PAUSE))
        return True

    def _look_for_deadlock(self, call: _Call) -> None:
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
                self._settle(stuck, Met(f"ranks made different calls: {_sides(seen)}."))

    def _absentees(self, call: _Call) -> tuple[str, tuple[int, ...]]:
        calls = self._calls_of(self._members(call))
        missing = {rank: calls[rank] for rank in self._missing(call, calls)}
        why = f"{call.text} still waits for {named_ranks(missing)}. Last calls: {_sides(missing)}."
        return why, tuple(missing)

    def _missing(self, call: _Call, calls: dict[int, _Call]) -> list[int]:
        return [rank for rank, theirs in calls.items() if theirs.key != call.key]

    def _is_open(self, call: _Call) -> bool:
        return bool(call.key) and not call.closed and not self._is_settled(call)

    def _calls_of(self, ranks: Sequence[int]) -> dict[int, _Call]:
        """The store can read many keys at once, but only if it has them all."""
        keys = [f"call/{rank}" for rank in ranks]
        if len(keys) <= _MOST_KEYS and self._store.check(keys):
            calls = (_Call(*json.loads(post)) for post in self._store.multi_get(keys))
            return dict(zip(ranks, calls, strict=True))
        if not (half := len(ranks) // 2):
            return {ranks[0]: _Call("", "none yet", [])}
        return self._calls_of(ranks[:half]) | self._calls_of(ranks[half:])

    def _members(self, call: _Call) -> Sequence[int]:
        return range(self._world_size) if call.ranks is None else call.ranks

    def _deliver(self, call: _Call) -> None:
        self._latest = call
        # A rank that is no member waits for no one, so it must not seem to.
        posted = call if self._rank in self._members(call) else call._replace(key="")
        self._store.set(f"call/{self._rank}", json.dumps(posted))

    def _settle(self, call: _Call, met: Met) -> Met:
        """Post this outcome, unless there is one. It returns the one that stands."""
        outcome = json.dumps([met.error, met.timed_out, met.missing])
        return _read(self._store.compare_set(f"outcome/{call.key}", "", outcome))

    def _is_settled(self, call: _Call) -> bool:
        return bool(self._store.check([f"outcome/{call.key}"]))


def _read(outcome: bytes) -> Met:
    error, timed_out, missing = json.loads(outcome)
    return Met(error, timed_out, tuple(missing))


def _raise_for(met: Met) -> None:
    if met.timed_out:
        raise BarrierTimeout(met.error, met.missing)
    if met.error:
        raise UsageError(met.error)


def _sides(calls: dict[int, _Call]) -> str:
    by_text: dict[str, list[int]] = {}
    for rank, call in sorted(calls.items()):
        by_text.setdefault(call.text + (", then close()" if call.closed else ""), []).append(rank)
    return listed([f"{named_ranks(ranks)}: {text}" for text, ranks in by_text.items()], "; ")
