"""One worker's `snapshot()` and `restore()`."""

from __future__ import annotations

import contextlib
import gc
import json
import operator
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from functools import partial
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from meshcoord._agent_link import AgentLink
from meshcoord._agreement.agreement import Agreement
from meshcoord._identity import WorkerIdentity
from meshcoord._snapshots import restoring, settings
from meshcoord._snapshots.errors import Unrestorable
from meshcoord._snapshots.flattening import Flattened, Start, Survey
from meshcoord._snapshots.loading import Loading
from meshcoord._snapshots.originals import Originals
from meshcoord._snapshots.places import Place
from meshcoord._snapshots.reading import SavedSnapshot
from meshcoord._snapshots.restoring import GENERATORS, STATE, Prepared
from meshcoord._snapshots.snapshot import Snapshot
from meshcoord._snapshots.source import AgentSource
from meshcoord._snapshots.values import generators
from meshcoord._snapshots.values.stateful import Role
from meshcoord._snapshots.writing import Check, Writer
from meshcoord_hooks import steps
from meshcoord_protocol.errors import SnapshotMismatch, UsageError
from meshcoord_protocol.job import Mode, Runtime
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.snapshots import (
    EARLIER_RUN,
    EndRestore,
    FindSnapshots,
    PartId,
    RestoreOffer,
    RestoreResult,
    SnapshotId,
)
from meshcoord_protocol.text import listed, one_line

if TYPE_CHECKING:
    from meshcoord._snapshots.torch.overlap import Overlap

_OVERLAP = "meshcoord._snapshots.torch.overlap"
_MOST_NAMES_TOLD = 32
_MAYBE_WEIGHTS = (Role.LOOSE, Role.HELD)
_AFTER_MISMATCH = (
    "To change the state's shape in a running job, use "
    "`coordinator restart JOB --discard-snapshots`."
)
_AFRESH = "An earlier run has left it in --snapshot-dir. To start afresh, give --discard-snapshots."


# Given a snapshot's step and label: the key of the state to restore, or None for all of it.
Choose = Callable[[int, Any], str | None]


class _Proposal(NamedTuple):
    """The newest snapshot that this rank is ready to load, if any."""

    snapshot: SnapshotId | None = None
    prepared: Prepared | None = None
    # Why it isn't a newer one.
    reason: str = ""
    mismatch: str = ""


class _Remark(NamedTuple):
    """What a rank has to tell the others of its proposal."""

    reason: str
    mismatch: str
    left: Sequence[str] = ()
    carried: Sequence[str] = ()
    warnings: Sequence[str] = ()
    has_edits: bool = False


def print_warning(message: str) -> None:
    print(f"meshcoord: warning: {one_line(message)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _collecting_later() -> Iterator[None]:
    """An index has many small objects, and making them would start one collection after another."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Snapshots:
    def __init__(
        self,
        agent: AgentLink,
        identity: WorkerIdentity,
        agreement: Agreement,
        mesh: Mesh,
        coords: dict[str, int],
        warn: Callable[[str], None] = print_warning,
    ) -> None:
        assert identity.assignment
        self._agent = agent
        self._identity = identity
        self._agreement = agreement
        self._warn = warn
        self._in_place = identity.runtime is not Runtime.JAX
        self._header = {
            "rank": identity.rank,
            "layout": f"{mesh}, {identity.mode}",
            "axes": dict(zip(mesh.names, mesh.shape, strict=True)),
            "coords": coords if identity.mode is Mode.PER_DEVICE else {},
        }
        for_disk = bool(identity.spec and identity.spec.has_snapshot_dir)
        self._writer = Writer(agent, len(identity.assignment.ranks) > 1, for_disk, warn)
        self._latest: tuple[int, Any] | None = None
        self._overlap: Overlap | None = None
        self._may_overlap, self._taken_at = True, time.monotonic()
        # How often this worker's processes have called restore().
        self.attempts = 0

        # The state as the first call of restore() found it.
        self._start: Start | None = None
        # Its id, since holding it would keep the script from freeing its model.
        self._state_id: int | None = None
        self._originals = Originals()
        self._settings: dict[str, str] = {}
        # The arrays that have had NaN from the start, and so mean to.
        self._with_nan: set[str] = set()

    @_collecting_later()
    def take(
        self, step: int, state: Any, label: Any = None, wait: bool = True, is_promised: bool = True
    ) -> None:
        """`label` is JSON, by which a `Choose` can know this snapshot.

        `is_promised` is whether it is the script itself that has chosen not to `wait`.
        """
        step = _checked_step(step)
        if (step, label) == self._latest:
            if wait:
                self.finish()
            return
        self.finish(insists=False)
        flattened = Flattened(state)
        top = flattened.add(Place(STATE), state, self._start)
        if self._in_place and id(state) != self._state_id:
            top.pop("deleted", None)  # It is another dict, which may never have had them.
        elif self._in_place:
            flattened.mark_replaced(self._originals)
        flattened.add(Place(GENERATORS), generators.generators(generators.in_use()))

        has_weights = any(piece.role is Role.WEIGHT for piece in flattened.pieces.values())
        header = self._header | {
            "label": label,
            "has_weights": has_weights,
            "knows_start": self._start is not None,
            "settings": self._settings,
            "processes": generators.count_other_processes(),
        }
        self._writer.next_turn()
        write = partial(self._write, step, flattened, header)
        overlap = (
            not wait and self._may_overlap and "torch" in sys.modules and import_module(_OVERLAP)
        )
        if overlap and overlap.is_worth_it(flattened):
            interval = time.monotonic() - self._taken_at
            self._overlap = overlap.Overlap(flattened, write, is_promised, interval)
        else:
            write()
        self._latest, self._taken_at = (step, label), time.monotonic()

    def finish(self, insists: bool = True) -> None:
        """Wait for the snapshot that is being copied.

        One that the agent has put off is taken now if the caller `insists`, or else never.
        """
        overlap, self._overlap = self._overlap, None
        if not overlap:
            return
        overlap.end(insists)
        if overlap.trouble and self._latest:
            self._may_overlap = False
            self._warn(
                f"the snapshot of step {self._latest[0]} was dropped, since {overlap.trouble}. "
                "From now on, training waits while a snapshot is copied."
            )
            self._latest = None

    @property
    def seconds_after_return(self) -> float:
        """What the latest snapshot has cost training since `take` returned."""
        return self._overlap.seconds if self._overlap else 0.0

    def _write(
        self,
        step: int,
        state: Flattened,
        header: dict[str, Any],
        can_wait: bool = False,
        check: Check | None = None,
    ) -> bool:
        """False if the agent had no buffer for it."""
        roles = [Role.WEIGHT, Role.HELD] if header["has_weights"] else _MAYBE_WEIGHTS
        with_nan = state.with_nan(roles)
        self._with_nan.intersection_update(with_nan)
        if turned := [name for name in with_nan if name not in self._with_nan]:
            self._writer.skip(step, f"{turned[0]} has NaN")
            return True
        header = header | {"with_nan": sorted(self._with_nan)}
        return self._writer.write(step, state, header, can_wait, check)

    @_collecting_later()
    def restore(
        self,
        state: Any,
        newer_than: int | None = None,
        choose: Choose | None = None,
        is_as_made: bool = True,
    ) -> Snapshot | None:
        """`choose` is asked about earlier generations' snapshots, and may raise Unrestorable.

        Unless the state `is_as_made` by the script, its values say nothing about edits.
        """
        newer_than = _checked_newer_than(newer_than)
        self.finish()
        # Asking an object for its state may draw random numbers.
        with generators.undisturbed():
            survey = Survey(state)
            survey.add(Place(STATE), state)
        is_first = self._start is None
        own_settings = settings.of(state) if is_first and is_as_made else {}
        is_writers = not is_first and id(state) == self._state_id
        if is_first:
            self._start, self._settings = survey.entries, settings.hashed(own_settings)
            if self._in_place:
                self._state_id, self._originals = id(state), survey.originals

        def prepare(first: PartId) -> Prepared:
            if newer_than is not None and first.snapshot.step <= newer_than:
                raise Unrestorable(f"it isn't newer than the script's own step {newer_than}")
            source, host_rank = AgentSource(self._agent, first), self._identity.host_rank
            saved = SavedSnapshot(source, host_rank, self._agent.local_rank, self._header)
            label = saved.ranks[0].index["label"]
            if label and not choose:
                raise Unrestorable("--snapshots took it, and not the script")
            key = choose(first.snapshot.step, label) if choose else None
            is_ours = is_writers and first.snapshot.generation == self._identity.generation
            loading = Loading(saved, state, self._in_place, is_ours)
            cleanup.callback(loading.close)
            if key:
                return restoring.prepare_part(saved, loading, state, key)
            return restoring.prepare(saved, loading, state, own_settings)

        offer = self._begin_attempt()
        offered = [
            first
            for first in offer.snapshots
            if not choose or first.snapshot.generation < self._identity.generation
        ]
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._agent.ask, EndRestore())
            ours, remarks = _Proposal(), list[_Remark]()
            if offered:
                with generators.undisturbed():
                    ours, remarks = self._agree_on_one(offered, prepare)
            result = RestoreResult(ours.snapshot, ours.reason or offer.reason)
            is_step = newer_than is not None and abs(newer_than) < 2**63
            self._agent.ask(replace(result, newer_than=newer_than) if is_step else result)
            # The agents tell only of the first call after a restart.
            is_resumed = any(first.snapshot.generation == EARLIER_RUN for first in offered)
            is_told = is_first and (self._identity.generation or is_resumed)
            if ours.reason and not is_told and self._identity.rank == 0:
                self._warn(f"restore() has passed over a snapshot: {ours.reason}")
            if not ours.snapshot or not ours.prepared:
                if is_first:
                    self._with_nan = set(survey.with_nan(Role))
                return None
            survey.pieces.clear()  # They would keep alive the memory that loading replaces.
            restored = ours.prepared.load()
        self._latest, self._with_nan = (ours.snapshot.step, None), ours.prepared.with_nan
        self._settings |= ours.prepared.settings
        self._tell(remarks, settings.overridden(ours.prepared.edits, restored))
        steps.note_restored(ours.snapshot.step)
        return Snapshot(ours.snapshot.step, restored, tuple(ours.prepared.left))

    def close(self, has_failed: bool = False) -> None:
        self.finish(insists=not has_failed)
        self._writer.close()

    def _begin_attempt(self) -> RestoreOffer:
        # It names the ranks that never come, and all snapshots are written once it is passed.
        self._agreement.barrier("restore()", None)
        offer = self._agent.ask(FindSnapshots(self._agreement.timeout))
        assert isinstance(offer, RestoreOffer)
        self._writer.begin_attempt()
        self._latest, self.attempts = None, offer.restores
        return offer

    def _agree_on_one(
        self, offered: Sequence[PartId], prepare: Callable[[PartId], Prepared]
    ) -> tuple[_Proposal, list[_Remark]]:
        """Each round ends in agreement, or goes on from the oldest that any rank has proposed."""
        ours, reason = _propose(offered, prepare), ""
        while True:
            proposals, remarks = self._compare(ours)
            if mismatch := ours.mismatch or max(remark.mismatch for remark in remarks):
                is_resumed = offered[0].snapshot.generation == EARLIER_RUN
                raise SnapshotMismatch(f"{mismatch}\n{_AFRESH if is_resumed else _AFTER_MISMATCH}")
            reason = reason or max(remark.reason for remark in remarks)
            if None in proposals:
                return _Proposal(reason=reason), remarks
            if len(proposals) == 1:
                return ours._replace(reason=reason), remarks
            if ours.snapshot != (oldest := SnapshotId(*min(proposals))):
                ours = _propose([part for part in offered if part.snapshot <= oldest], prepare)

    def _compare(self, ours: _Proposal) -> tuple[set[Any], list[_Remark]]:
        """The ranks' distinct proposals, and their remarks.

        A barrier returns only its commonest payloads, and no proposal may be left out. So remarks,
        which can all differ, have a barrier of their own, if any rank has one.
        """
        remark = _Remark(ours.reason, ours.mismatch)
        if its := ours.prepared:
            remark = remark._replace(
                left=its.left[:_MOST_NAMES_TOLD],
                carried=its.carried[:_MOST_NAMES_TOLD],
                warnings=its.warnings[:_MOST_NAMES_TOLD],
                has_edits=bool(its.edits),
            )
        heard = self._gather("steps", [ours.snapshot and astuple(ours.snapshot), any(remark)])
        proposals = {proposal and tuple(proposal) for proposal, _ in heard}
        if not any(has_remark for _, has_remark in heard):
            return proposals, [remark]
        return proposals, [_Remark(*each) for each in self._gather("why", remark)]

    def _tell(self, remarks: list[_Remark], overridden: list[str]) -> None:
        if any(remark.has_edits for remark in remarks):
            overridden = list(chain(*self._gather("edits", overridden[:_MOST_NAMES_TOLD])))
        if self._identity.rank:
            return
        left = [name for remark in remarks for name in remark.left]
        carried = [name for remark in remarks for name in remark.carried]
        lines = restoring.lines_for(left, carried, self._identity.world_size)
        if overridden:
            lines.append(
                "restore() has overridden what the script now sets differently. To keep a change, "
                f"make it after restore(): {listed(dict.fromkeys(overridden), '; ')}"
            )
        for line in dict.fromkeys(chain(lines, *(remark.warnings for remark in remarks))):
            self._warn(line)

    def _gather(self, what: str, value: Any) -> list[Any]:
        gathered = self._agreement.gather(f"restore(): {what}", json.dumps(value).encode())
        return list(map(json.loads, gathered))


def _propose(offered: Sequence[PartId], prepare: Callable[[PartId], Prepared]) -> _Proposal:
    reason = ""
    for first in offered:
        try:
            return _Proposal(first.snapshot, prepare(first), reason)
        except Unrestorable as error:
            reason = reason or one_line(f"step {first.snapshot.step} {error.verb}: {error}")
        except SnapshotMismatch as error:
            return _Proposal(mismatch=one_line(str(error)))
    return _Proposal(reason=reason)


def _checked_step(step: Any) -> int:
    try:
        if abs(number := operator.index(step)) < 2**63:
            return number
    except TypeError:
        pass
    raise UsageError(
        f"snapshot() takes the step first, as a whole number, not {one_line(repr(step))}."
    )


def _checked_newer_than(step: Any) -> int | None:
    try:
        return None if step is None else operator.index(step)
    except TypeError:
        raise UsageError(
            f"restore() takes a whole number or None as newer_than, not {one_line(repr(step))}."
        ) from None
