"""Which snapshots may not be restored: those that were discarded, or keep failing the script.

After two failures in which the run got no further, it goes back one snapshot with each failure.
Snapshots that it took again on the way count as the ones that they repeat. It never goes back
beyond the disk's, since a run that began anew would put its first steps in their place.
"""

from __future__ import annotations

import signal

from meshcoord_coordinator.core.failures.restart_budget import has_new_step
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.errors import exit_code_for_signal
from meshcoord_protocol.failure import Failure, FailureKind, Verdict
from meshcoord_protocol.job import Phase
from meshcoord_protocol.snapshots import Holdings, SnapshotId
from meshcoord_protocol.storage import Ending, Record

_FAILURES_TO_PASS_OVER = 2
_FAILURES_REMEMBERED = 16
# This many of those that the state seldom causes count as one, so that an outage costs no snapshot.
_OUTSIDE_FAILURES_AS_ONE = 3
_SCRIPTS_OWN = (FailureKind.EXCEPTION, FailureKind.EXIT, FailureKind.SIGNAL, FailureKind.HANG)
_SIGNALS_FROM_OUTSIDE = [
    exit_code_for_signal(signum)
    for signum in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGBUS)
]


def is_discarded(record: Record, snapshot: SnapshotId) -> bool:
    return max(0, snapshot.generation) < record.snapshots_from


def why_unusable(job: Job, snapshot: SnapshotId) -> str:
    """Empty if it may be restored."""
    record = job.record
    if is_discarded(record, snapshot):
        return "an operator discarded the snapshots"
    if any(each.first.snapshot == snapshot for each in job.disk.snapshots):
        return ""
    failed = record.failed_after
    if len(failed) < _FAILURES_TO_PASS_OVER or snapshot.generation > record.failed_generation:
        return ""
    oldest = min(failed, key=lambda each: each.number)
    why = f"the script kept failing, and got no further after restoring step {oldest.step}"
    return why if snapshot.number >= oldest.number else ""


def discard(transition: Transition) -> None:
    """Discard those that exist, and those that the workers take as they stop."""
    record = transition.job.record
    has_begun = record.phase is not Phase.WAITING
    transition.update(snapshots_from=record.generation + has_begun)


def on_restart(transition: Transition, verdict: Verdict | None) -> None:
    """Note how far the generation got. If no further, hold its failure against the state."""
    job, record = transition.job, transition.job.record
    holdings = job.snapshots.holdings.values()
    current = [held for held in holdings if held.generation == record.generation]
    restored = _tried(job, current)
    begun = max((held.begun for held in current), default=0)
    if not (restored or begun):
        return
    first = restored.number if restored else 0
    # Snapshots that were left out, as for NaN, are no progress.
    flaws = (held.flaw.snapshot for held in current if held.flaw)
    reached = min(
        [first + begun, *(f.number - 1 for f in flaws if f.generation == record.generation)]
    )
    has_taken = reached > first or (restored and restored.generation == record.generation)
    if not restored or (has_taken and reached > record.furthest_snapshot) or has_new_step(job):
        furthest = max(reached, record.furthest_snapshot) if restored else reached
        transition.update(furthest_snapshot=furthest, failed_after=(), outside_failures=0)
    elif (
        verdict
        and record.ending is Ending.FAILURE
        and verdict.cause.kind is not FailureKind.HOST_LOST
    ):
        _count_against(transition, restored, verdict.cause)


def _tried(job: Job, current: list[Holdings]) -> SnapshotId | None:
    """The snapshot that the generation restored, or else the one that it failed to get ready."""
    if results := [held.result for held in current if held.result]:
        return results[0].snapshot
    call = job.snapshots.round
    offered = call.offered if call and call.generation == job.record.generation else None
    return next(iter(offered)).snapshot if offered else None


def _count_against(transition: Transition, restored: SnapshotId, cause: Failure) -> None:
    record = transition.job.record
    transition.update(failed_generation=record.generation)
    if not _is_scripts(cause):
        transition.update(outside_failures=(record.outside_failures + 1) % _OUTSIDE_FAILURES_AS_ONE)
        if transition.job.record.outside_failures:
            return
    transition.update(failed_after=(*record.failed_after, restored)[-_FAILURES_REMEMBERED:])
    if why := why_unusable(transition.job, restored):
        transition.log(EventKind.WARNING, f"{why}, so that snapshot is passed over")


def _is_scripts(cause: Failure) -> bool:
    is_peers = cause.lost_peer and cause.kind is not FailureKind.HANG
    is_outside = cause.hardware or cause.is_io or cause.exit_code in _SIGNALS_FROM_OUTSIDE
    return cause.kind in _SCRIPTS_OWN and not is_peers and not is_outside
