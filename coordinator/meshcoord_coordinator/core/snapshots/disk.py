"""Having hosts write a snapshot to disk: when the first host asks, and when hosts or the job go.

We name the snapshot and its writers. They do the rest among themselves, through the folder.
"""

from __future__ import annotations

from dataclasses import replace

from meshcoord_coordinator.core.snapshots.inventory import DiskRound, parts_of
from meshcoord_coordinator.core.snapshots.passing_over import is_discarded
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.agent import Notice
from meshcoord_protocol.errors import EXIT_USAGE
from meshcoord_protocol.job import Outcome, Phase
from meshcoord_protocol.rules.disk_writers import Writers, choose_writers
from meshcoord_protocol.snapshots import DiskOrder, DiskReport, Holdings, SnapshotId
from meshcoord_protocol.text import one_line, strip_control_characters

# For the last snapshot, when writers keep going away.
_MOST_TRIES = 4
_LONGEST_REFUSAL = 4096


def on_holdings(transition: Transition, host: str, holdings: Holdings) -> None:
    job, disk, report = transition.job, transition.job.disk, holdings.disk
    if not report:
        return
    if report.refusal and not job.record.generation and job.is_active(host):
        why = strip_control_characters(f"on host {host}, {report.refusal}"[:_LONGEST_REFUSAL])
        disk.outcome = Outcome(Phase.FAILED, EXIT_USAGE, why)
    if host in disk.leavers:
        disk.leavers[host] = holdings
    if report.snapshots and not _has(job, report.snapshots[0].first.snapshot):
        disk.snapshots = report.snapshots
    current = disk.round
    if current and host in current.unfinished and report.round == current.order.round:
        current.unfinished.remove(host)
        if report.has_failed:
            _on_failure(transition, current, host, report)
        elif host == current.leader:
            _on_success(transition, current)


def on_leaving(job: Job, host: str) -> None:
    """The rest of the job's hosts may be about to go too, with no time left to write."""
    if job.record.spec.has_snapshot_dir:
        job.disk.leavers[host] = job.snapshots.holdings.get(host, Holdings(0))
        job.disk.is_owed |= job.is_active(host) or job.record.phase is Phase.WAITING


def on_stream_ended(transition: Transition, host: str) -> None:
    disk = transition.job.disk
    disk.leavers.pop(host, None)
    if disk.round and host in disk.round.unfinished:
        disk.is_owed, disk.asked = disk.is_owed or disk.round.is_last, None
        _cancel(transition)


def proceed(transition: Transition) -> None:
    job, disk = transition.job, transition.job.disk
    if not job.record.spec.has_snapshot_dir:
        return
    if disk.snapshots_from != job.record.snapshots_from:
        disk.snapshots_from = job.record.snapshots_from
        _cancel(transition)
        transition.send(job.hosts, DiskOrder(snapshots_from=disk.snapshots_from))
    if disk.is_owed and not job.record.halt:
        write_last(transition)
    if not (disk.round and disk.round.is_last):
        _grant_wish(transition)
        if not (disk.is_owed or job.record.halt):
            _let_go(transition)


def write_last(transition: Transition) -> bool:
    """See to it that the newest whole snapshot is written. False if there is no more to do."""
    job, disk = transition.job, transition.job.disk
    disk.is_owed = False
    snapshot, writers = _last(job) or (None, {})
    if snapshot and _has(job, snapshot):
        _announce(transition)
    if not snapshot or _has(job, snapshot) or snapshot == disk.given_up:
        return bool(disk.round and disk.round.is_last)
    if not (disk.round and disk.round.order.is_for(snapshot)):
        if disk.tries >= _MOST_TRIES:
            _cancel(transition)
            _warn(transition, f"step {snapshot.step} was not written to disk: hosts kept going")
            disk.given_up, disk.tries = snapshot, 0
            return False
        disk.tries += 1
        _begin(transition, snapshot, writers)
    assert disk.round
    if not disk.round.is_last:
        _tell_all(transition, f"writing step {snapshot.step} to disk")
    disk.round.is_last, disk.round.order = True, replace(disk.round.order, snapshot=snapshot)
    return True


def on_end(transition: Transition) -> None:
    disk = transition.job.disk
    disk.round, disk.outcome, disk.is_owed = None, None, False
    _let_go(transition)


def _last(job: Job) -> tuple[SnapshotId, Writers] | None:
    """Even one that the run has passed over, since the script may be mended before the next."""
    if not job.record.spec.has_snapshot_dir:
        return None
    present = {h: each for h, each in job.snapshots.holdings.items() if h not in job.contact.absent}
    held = {
        host: [p.id for p in parts_of(holdings) if not is_discarded(job.record, p.id.snapshot)]
        for host, holdings in (present | job.disk.leavers).items()
    }
    return choose_writers(held, job.plan.host_ranks if job.plan else {})


def _has(job: Job, snapshot: SnapshotId) -> bool:
    """Whether this one or a newer one is on disk."""
    return any(each.first.snapshot >= snapshot for each in job.disk.snapshots)


def _grant_wish(transition: Transition) -> None:
    job, disk = transition.job, transition.job.disk
    first = job.plan and job.snapshots.holdings.get(job.plan.slots[0].host)
    if not (job.plan and first and first.disk and (wanted := first.disk.wanted)):
        return
    is_current = wanted.generation == job.record.generation and not job.record.retired
    if disk.asked == (wanted, first.disk.round) or not is_current or job.record.outcome:
        return
    hosts = job.plan.host_ranks
    if all(job.is_active(host) and host not in job.contact.absent for host in hosts):
        disk.asked = wanted, first.disk.round
        _begin(transition, wanted, {host: (number,) for host, number in hosts.items()})


def _begin(transition: Transition, snapshot: SnapshotId, writers: Writers) -> None:
    disk = transition.job.disk
    _cancel(transition, but=writers)
    # From the clock, so that a new coordinator's rounds aren't taken for those of the last.
    disk.latest_round = max(disk.latest_round + 1, int(transition.now * 1000))
    order = DiskOrder(disk.latest_round, snapshot, hosts=sum(map(len, writers.values())))
    leader = next(host for host, parts in writers.items() if 0 in parts)
    disk.round = DiskRound(order, leader, set(writers))
    for host, parts in writers.items():
        transition.send([host], replace(order, host_ranks=parts))


def _cancel(transition: Transition, but: Writers | None = None) -> None:
    disk = transition.job.disk
    if disk.round:
        transition.send(sorted(disk.round.unfinished - set(but or ())), DiskOrder())
    disk.round = None


def _on_success(transition: Transition, current: DiskRound) -> None:
    disk = transition.job.disk
    disk.round, disk.tries, disk.warning = None, 0, ""
    if current.is_last:
        _announce(transition)


def _announce(transition: Transition) -> None:
    disk = transition.job.disk
    if disk.snapshots and (newest := disk.snapshots[0]) != disk.announced:
        disk.announced = newest
        message = one_line(f"step {newest.first.snapshot.step} is on disk, in {newest.path}")
        transition.log(EventKind.SAVED, message)
        _tell_all(transition, message)


def _on_failure(transition: Transition, current: DiskRound, host: str, report: DiskReport) -> None:
    disk, snapshot = transition.job.disk, current.order.snapshot
    assert snapshot
    _cancel(transition)
    if current.is_last and not report.why:
        disk.is_owed = True
    elif current.is_last:
        disk.given_up, disk.tries = snapshot, 0
        _warn(transition, f"step {snapshot.step} was not written to disk: on {host}, {report.why}")
    elif report.why:
        _warn(transition, f"a snapshot was not written to disk: on {host}, {report.why}")


def _warn(transition: Transition, what: str) -> None:
    disk = transition.job.disk
    there = f"still has step {disk.snapshots[0].first.snapshot.step}" if disk.snapshots else ""
    message = one_line(f"{what}. The folder {there or 'has none'}.")
    if message != disk.warning:
        disk.warning = message
        transition.log(EventKind.WARNING, message)
        _tell_all(transition, f"warning: {message}")


def _tell_all(transition: Transition, message: str) -> None:
    job = transition.job
    transition.send([*job.hosts, *job.disk.leavers], Notice(message))


def _let_go(transition: Transition) -> None:
    disk = transition.job.disk
    transition.send(disk.leavers, DiskOrder(may_leave=True))
    disk.leavers.clear()
