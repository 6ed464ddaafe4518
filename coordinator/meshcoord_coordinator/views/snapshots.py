"""A job's latest snapshot, as operators see it."""

from __future__ import annotations

from dataclasses import replace

from meshcoord_coordinator.core.snapshots.passing_over import is_discarded
from meshcoord_coordinator.core.snapshots.restoring import restorable
from meshcoord_coordinator.core.state import Job
from meshcoord_protocol.snapshots import SnapshotStatus


def snapshot_status(job: Job) -> SnapshotStatus | None:
    in_memory = _in_memory(job) if job.snapshots.has_snapshots else None
    for disk in job.disk.snapshots:
        if not is_discarded(job.record, disk.first.snapshot):
            return replace(in_memory or SnapshotStatus(disk.first.snapshot.step, 0, 0), disk=disk)
    return in_memory


def _in_memory(job: Job) -> SnapshotStatus | None:
    wanted = min(job.record.spec.copies, max(0, len(job.hosts) - 1))
    reports = [
        held.latest
        for host, held in job.snapshots.holdings.items()
        if held.latest and held.generation == job.record.generation and job.is_active(host)
    ]
    if job.plan and len(reports) == len(job.plan.slots):
        # Hosts report at different moments, so the parts that they list seldom add up.
        copied = [each.copied_step for each in reports if each.copied_step is not None]
        return SnapshotStatus(
            step=min(each.step for each in reports),
            bytes=sum(each.bytes for each in reports),
            copies=min(each.copies for each in reports),
            copied_step=min(copied) if len(copied) == len(reports) else None,
            copies_wanted=wanted,
        )
    whole = [(key.snapshot, where) for key, where in restorable(job)[0].items() if where.is_whole]
    copies = {snapshot: min(map(len, where.holders.values())) - 1 for snapshot, where in whole}
    copied_step = next((snapshot.step for snapshot in copies if copies[snapshot]), None)
    for snapshot, where in whole:
        size = sum(where.sizes.values())
        return SnapshotStatus(snapshot.step, size, copies[snapshot], copied_step, wanted)
    return None
