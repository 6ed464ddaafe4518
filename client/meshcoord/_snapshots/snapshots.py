"""One session's `snapshot()` and `restore()`."""

from __future__ import annotations

import json
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from meshcoord._agent_link import AgentLink
from meshcoord._agreement.agreement import Agreement
from meshcoord._identity import WorkerIdentity
from meshcoord._snapshots import generators
from meshcoord._snapshots.containers import Path, name_of
from meshcoord._snapshots.flattening import Flattened
from meshcoord._snapshots.loading import Loading, Place
from meshcoord._snapshots.reading import SavedSnapshot, Unreadable
from meshcoord._snapshots.snapshot import Snapshot
from meshcoord._snapshots.writing import Writer
from meshcoord_protocol.errors import SnapshotMismatch, UsageError
from meshcoord_protocol.job import Runtime
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.snapshots import (
    EndRestore,
    FindSnapshots,
    PartId,
    RestoreOffer,
    RestoreResult,
    SnapshotId,
)
from meshcoord_protocol.text import listed, one_line

_STATE, _GENERATORS = ("state",), ("generators",)


class _Attempt(NamedTuple):
    """The newest snapshot that this rank is ready to load, if any."""

    snapshot: SnapshotId | None = None
    load: Callable[[], Any] | None = None
    # Why it isn't a newer one.
    reason: str = ""
    mismatch: str = ""


class Snapshots:
    def __init__(
        self, agent: AgentLink, identity: WorkerIdentity, agreement: Agreement, mesh: Mesh
    ) -> None:
        assert identity.assignment
        self._agent = agent
        self._identity = identity
        self._agreement = agreement
        self._header = {"rank": identity.rank, "layout": f"{mesh}, {identity.mode}"}
        self._writer = Writer(agent, has_neighbours=len(identity.assignment.ranks) > 1)
        self._latest_step: int | None = None

    def take(self, step: int, state: Any) -> None:
        step = _checked_step(step)
        if step == self._latest_step:
            return
        flattened = Flattened()
        flattened.add(_STATE, state)
        flattened.add(_GENERATORS, generators.generators(generators.in_use()))
        self._writer.write(step, flattened, self._header)
        self._latest_step = step

    def restore(self, state: Any) -> Snapshot | None:
        # It names the ranks that never come, and all snapshots are written once it is passed.
        self._agreement.barrier("restore()", None)
        offer = self._agent.ask(FindSnapshots(self._agreement.timeout))
        assert isinstance(offer, RestoreOffer)
        try:
            # Asking an object for its state may draw random numbers.
            with generators.undisturbed():
                snapshot, load, reason = self._agree_on_one(offer, state)
            self._agent.ask(RestoreResult(snapshot, reason))
            if not snapshot or not load:
                return None
            self._latest_step = snapshot.step
            return Snapshot(snapshot.step, load())
        finally:
            self._agent.ask(EndRestore())

    def close(self) -> None:
        self._writer.close()

    def _agree_on_one(
        self, offer: RestoreOffer, state: Any
    ) -> tuple[SnapshotId | None, Callable[[], Any] | None, str]:
        """Each round ends in agreement, or goes on from the oldest that any rank has proposed."""
        ours, reason = self._attempt(offer.snapshots, state), offer.reason
        while True:
            proposal = [ours.snapshot and astuple(ours.snapshot), ours.reason, ours.mismatch]
            gathered = self._agreement.gather("restore(): which", json.dumps(proposal).encode())
            steps, reasons, mismatches = zip(*map(json.loads, gathered), strict=True)
            if mismatch := ours.mismatch or max(mismatches):
                raise SnapshotMismatch(
                    f"{mismatch}\nTo change the state's shape in a running job, use "
                    "`coordinator restart JOB --discard-snapshots`."
                )
            reason = max(reasons) or reason
            if None in steps:
                return None, None, reason
            oldest = min(SnapshotId(*each) for each in steps)
            if all(SnapshotId(*each) == oldest for each in steps):
                return oldest, ours.load, reason
            if ours.snapshot != oldest:
                ours = self._attempt([p for p in offer.snapshots if p.snapshot <= oldest], state)

    def _attempt(self, offered: Sequence[PartId], state: Any) -> _Attempt:
        reason = ""
        for first in offered:
            try:
                return _Attempt(first.snapshot, self._prepare(first, state), reason)
            except Unreadable as error:
                reason = reason or one_line(f"step {first.snapshot.step} can't be read: {error}")
            except SnapshotMismatch as error:
                return _Attempt(mismatch=one_line(str(error)))
        return _Attempt(reason=reason)

    def _prepare(self, first: PartId, state: Any) -> Callable[[], Any]:
        saved = SavedSnapshot(self._agent, first, self._identity.host_rank, self._header)
        loading = Loading(saved, in_place=self._identity.runtime is not Runtime.JAX)
        load_state = loading.prepare(Place(_STATE), state)
        names = next(iter(saved.entries(_GENERATORS).values()))["keys"]
        load_generators = None
        # A lone rank's are equal on all ranks only for want of others.
        if saved.ours or len(saved.ranks) > 1:
            load_generators = loading.prepare(Place(_GENERATORS), generators.generators(names))
        else:
            loading.left += [(*_GENERATORS, name) for name in names]
        saved.fetch()

        def load() -> Any:
            restored = load_state() if load_state else state
            if load_generators:
                load_generators()
            if loading.left and self._identity.rank == 0:
                _warn_of(loading.left, is_resized=not saved.ours)
            return restored

        return load


def _checked_step(step: Any) -> int:
    try:
        if abs(number := operator.index(step)) < 2**63:
            return number
    except TypeError:
        pass
    raise UsageError(
        f"snapshot() takes the step first, as a whole number, not {one_line(repr(step))}."
    )


def _warn_of(left: Sequence[Path], is_resized: bool) -> None:
    names = [name_of(path) for path in left if path[:1] == _STATE]
    if modules := [name_of(path) for path in left if path[:1] == _GENERATORS]:
        names.append(f"the generators of {', '.join(modules)}")
    why = "differed between ranks, or weren't saved" if is_resized else "weren't saved"
    message = (
        f"restore() has left these as the script made them, since they {why}: {listed(names, '; ')}"
    )
    print(f"meshcoord: warning: {one_line(message)}", file=sys.stderr, flush=True)
