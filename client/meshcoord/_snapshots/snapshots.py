"""One session's `snapshot()` and `restore()`."""

from __future__ import annotations

import json
import operator
import sys
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from meshcoord._agent_link import AgentLink
from meshcoord._agreement.agreement import Agreement
from meshcoord._identity import WorkerIdentity
from meshcoord._snapshots.flattening import Flattened
from meshcoord._snapshots.loading import Loading
from meshcoord._snapshots.places import Load, Place
from meshcoord._snapshots.reading import SavedSnapshot, Unreadable
from meshcoord._snapshots.snapshot import Snapshot
from meshcoord._snapshots.values import generators
from meshcoord._snapshots.values.containers import name_of
from meshcoord._snapshots.writing import Writer
from meshcoord_protocol.errors import SnapshotMismatch, UsageError
from meshcoord_protocol.job import Mode, Runtime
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
_MOST_NAMES_TOLD = 32
_AFTER_MISMATCH = (
    "To change the state's shape in a running job, use "
    "`coordinator restart JOB --discard-snapshots`."
)


class _Attempt(NamedTuple):
    """The newest snapshot that this rank is ready to load, if any."""

    snapshot: SnapshotId | None = None
    load: Load | None = None
    left: tuple[str, ...] = ()
    warning: str = ""
    # Why it isn't a newer one.
    reason: str = ""
    mismatch: str = ""


class Snapshots:
    def __init__(
        self,
        agent: AgentLink,
        identity: WorkerIdentity,
        agreement: Agreement,
        mesh: Mesh,
        coords: dict[str, int],
    ) -> None:
        assert identity.assignment
        self._agent = agent
        self._identity = identity
        self._agreement = agreement
        self._header = {
            "rank": identity.rank,
            "layout": f"{mesh}, {identity.mode}",
            "axes": dict(zip(mesh.names, mesh.shape, strict=True)),
            "coords": coords if identity.mode is Mode.PER_DEVICE else {},
        }
        self._writer = Writer(agent, has_neighbours=len(identity.assignment.ranks) > 1, warn=_warn)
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
                ours, reason = self._agree_on_one(offer.snapshots, state)
            self._agent.ask(RestoreResult(ours.snapshot, reason or offer.reason))
            if not ours.snapshot or not ours.load:
                return None
            self._latest_step = ours.snapshot.step
            return Snapshot(ours.snapshot.step, ours.load(), ours.left)
        finally:
            self._agent.ask(EndRestore())

    def close(self) -> None:
        self._writer.close()

    def _agree_on_one(self, offered: Sequence[PartId], state: Any) -> tuple[_Attempt, str]:
        """Each round ends in agreement, or goes on from the oldest that any rank has proposed."""
        ours, reason = self._attempt(offered, state), ""
        while offered:
            proposals, remarks = self._compare(ours)
            left, reasons, mismatches = zip(*remarks, strict=True)
            if mismatch := ours.mismatch or max(mismatches):
                raise SnapshotMismatch(f"{mismatch}\n{_AFTER_MISMATCH}")
            reason = reason or max(reasons)
            if None in proposals:
                break
            if len(proposals) == 1:
                if self._identity.rank == 0:
                    _warn_of_restore([name for names in left for name in names], ours.warning)
                return ours, reason
            if ours.snapshot != (oldest := SnapshotId(*min(proposals))):
                ours = self._attempt([part for part in offered if part.snapshot <= oldest], state)
        return _Attempt(), reason

    def _compare(self, ours: _Attempt) -> tuple[set[Any], list[Any]]:
        """The ranks' distinct proposals, and their remarks.

        A barrier returns only its commonest payloads, and no proposal may be left out. So remarks,
        which can all differ, have a barrier of their own, if any rank has one.
        """
        remark = [ours.left[:_MOST_NAMES_TOLD], ours.reason, ours.mismatch]
        heard = self._gather("steps", [ours.snapshot and astuple(ours.snapshot), any(remark)])
        proposals = {proposal and tuple(proposal) for proposal, _ in heard}
        are_remarks = any(has_remark for _, has_remark in heard)
        return proposals, self._gather("why", remark) if are_remarks else [remark]

    def _gather(self, what: str, value: Any) -> list[Any]:
        gathered = self._agreement.gather(f"restore(): {what}", json.dumps(value).encode())
        return list(map(json.loads, gathered))

    def _attempt(self, offered: Sequence[PartId], state: Any) -> _Attempt:
        reason = ""
        for first in offered:
            try:
                return self._prepare(first, state)._replace(reason=reason)
            except Unreadable as error:
                reason = reason or one_line(f"step {first.snapshot.step} can't be read: {error}")
            except SnapshotMismatch as error:
                return _Attempt(mismatch=one_line(str(error)))
        return _Attempt(reason=reason)

    def _prepare(self, first: PartId, state: Any) -> _Attempt:
        saved = SavedSnapshot(self._agent, first, self._identity.host_rank, self._header)
        loading = Loading(saved, in_place=self._identity.runtime is not Runtime.JAX)
        load_state = loading.prepare(Place(_STATE), state)
        left = list(map(name_of, loading.findings.left))

        # A lone rank's generators are equal on all ranks only for want of others.
        are_comparable = saved.ours or len(saved.ranks) > 1
        load_generators = []
        names = saved.find(_GENERATORS, saved.ranks).first["keys"]
        for name, generator in generators.generators(names).items():
            if are_comparable and (its := loading.prepare(Place((*_GENERATORS, name)), generator)):
                load_generators.append(its)
            else:
                left.append(f"the generator of {name}")
        saved.fetch()

        def load() -> Any:
            restored = load_state() if load_state else state
            for load_generator in load_generators:
                load_generator()
            return restored

        bare = listed(list(map(name_of, loading.bare_optimizers)))
        warning = bare and (
            f"{bare} is an optimizer's state dict, so restore() can't reach the optimizer. Put the "
            "optimizer itself into the state, or give its load_state_dict() the restored dict."
        )
        return _Attempt(first.snapshot, load, tuple(left), warning)


def _checked_step(step: Any) -> int:
    try:
        if abs(number := operator.index(step)) < 2**63:
            return number
    except TypeError:
        pass
    raise UsageError(
        f"snapshot() takes the step first, as a whole number, not {one_line(repr(step))}."
    )


def _warn_of_restore(left: Sequence[str], other: str) -> None:
    names = listed(dict.fromkeys(left), "; ")
    of_left = names and (
        "restore() has left these as the script made them, since they differed between ranks, or "
        f"weren't saved: {names}"
    )
    for warning in filter(None, (of_left, other)):
        _warn(warning)


def _warn(message: str) -> None:
    print(f"meshcoord: warning: {one_line(message)}", file=sys.stderr, flush=True)
