"""Which snapshots may not be restored: those that were discarded, or keep failing the script."""

from __future__ import annotations

import re

from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.failure import Failure, FailureKind, Verdict
from meshcoord_protocol.job import Phase
from meshcoord_protocol.snapshots import SnapshotId
from meshcoord_protocol.storage import Record

_FAILURES_TO_PASS_OVER = 2
_FAILURES_REMEMBERED = 16
_SCRIPTS_OWN = (FailureKind.EXCEPTION, FailureKind.EXIT, FailureKind.SIGNAL, FailureKind.HANG)
# What no state can cause: an I/O error, or a process that someone else has ended.
_FROM_OUTSIDE = re.compile(
    r"\[Errno |SIG(KILL|TERM|INT|HUP|BUS)\b"
    r"|\b(OS|IO|EOF|Timeout|Permission|FileNotFound|BrokenPipe|HTTP|URL|Connection\w*)Error\b"
)


def why_unusable(record: Record, snapshot: SnapshotId) -> str:
    """Empty if it may be restored."""
    if snapshot.generation < record.snapshots_from:
        return "an operator discarded the snapshots"
    if record.failed_after.count(snapshot) >= _FAILURES_TO_PASS_OVER:
        return f"the script failed twice after restoring step {snapshot.step}"
    return ""


def discard(transition: Transition) -> None:
    """Discard those that exist, and those that the workers take as they stop."""
    record = transition.job.record
    has_begun = record.phase is not Phase.WAITING
    transition.update(snapshots_from=record.generation + has_begun)


def on_failure(transition: Transition, verdict: Verdict) -> None:
    """Count it against the snapshot that the generation restored, unless it took another."""
    job, record = transition.job, transition.job.record
    holdings = job.snapshots.holdings.values()
    current = [held for held in holdings if held.generation == record.generation]
    restored = next((held.result.snapshot for held in current if held.result), None)
    if not restored or record.planned or not _is_scripts(verdict.cause):
        return
    if all(held.latest for held in current):
        return
    transition.update(failed_after=(*record.failed_after, restored)[-_FAILURES_REMEMBERED:])
    if why := why_unusable(job.record, restored):
        transition.log(EventKind.WARNING, f"{why}, so that snapshot is passed over")


def _is_scripts(cause: Failure) -> bool:
    is_others = cause.hardware or (cause.lost_peer and cause.kind is not FailureKind.HANG)
    return cause.kind in _SCRIPTS_OWN and not is_others and not _FROM_OUTSIDE.search(cause.detail)
