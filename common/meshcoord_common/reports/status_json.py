"""A job's status as the JSON that `status` and `plan` print."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from meshcoord_common.reports.advice import advice, is_long_for_a_step, looks_stuck
from meshcoord_common.reports.losses import goodput, losses, totals
from meshcoord_common.reports.ranks import RankView, RankViews
from meshcoord_common.reports.verdict_json import cause_json
from meshcoord_protocol.job import Phase, Progress, Report
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.operator import HostState, HostView, JobStatus
from meshcoord_protocol.snapshots import SnapshotStatus
from meshcoord_protocol.stalls import NonFinite, Stuck
from meshcoord_protocol.text import byte_size, count, duration, folded

Json = dict[str, Any]

_ONLY_STORED = ("verdict", "log", "mesh", "steps", "earlier", "job_ended")


def describe(status: JobStatus, with_ranks: bool = True) -> Json:
    hosts = status.hosts if with_ranks else ()
    ranks = RankViews(status.mode, status.generation, status.verdict, status.stuck)
    return {
        **summarize(status),
        "earlier_runs": list(status.earlier_runs),
        "generations": list(_chapters(status)),
        "lost": _lost(status),
        "hosts": [_host(host) for host in status.hosts],
        "ranks": [rank_json(host, rank, status.mesh) for host in hosts for rank in ranks.of(host)],
    }


def summarize(status: JobStatus) -> Json:
    return {
        "job": status.job,
        "run_id": status.run_id,
        "phase": status.phase.value,
        "reason": status.reason,
        "began": status.began,
        "ended": status.ended,
        "generation": status.generation,
        "restarts": status.restarts,
        "max_restarts": status.spec.max_restarts,
        "restart_window": status.spec.restart_window,
        "runtime": status.spec.runtime.value,
        "device": status.spec.device.value,
        "mode": status.mode.value,
        "mesh": {axis.name: axis.size for axis in status.mesh.axes},
        "mesh_is_unknown": status.mesh_is_unknown,
        "digest": status.digest or None,
        "cause": status.verdict and cause_json(status.verdict),
        "progress": status.progress and _progress(status, status.progress),
        "looks_stuck": looks_stuck(status),
        "stuck": status.stuck and _stuck(status.stuck),
        "stragglers": [asdict(straggler) for straggler in status.stragglers],
        "non_finite": status.non_finite and _non_finite(status.non_finite),
        "features_off": [
            {**vars(off), "hosts": list(off.hosts), "message": str(off)}
            for off in status.features_off
        ],
        "snapshot": status.snapshot and _snapshot(status.snapshot, status.time),
        "restored": status.restored and asdict(status.restored),
        "advice": advice(status),
    }


def _progress(status: JobStatus, progress: Progress) -> Json:
    is_moving = status.phase is Phase.RUNNING and not status.stuck
    is_moving = is_moving and not is_long_for_a_step(progress, status.step_age or 0)
    return {
        "step": progress.step,
        "steps_per_second": progress.steps_per_second if is_moving else 0.0,
        "seconds_ago": status.step_age,
        "inferred": progress.is_inferred,
    }


def _stuck(stuck: Stuck) -> Json:
    return {
        "seconds": stuck.seconds,
        "ranks": list(stuck.ranks),
        "hosts": list(stuck.hosts),
        "operation": stuck.operation or None,
        "group": stuck.group or None,
        "message": stuck.message,
    }


def _non_finite(first: NonFinite) -> Json:
    return {**vars(first), "ranks": list(first.ranks), "hosts": list(first.hosts)}


def _snapshot(snapshot: SnapshotStatus, now: float) -> Json:
    copies = f"copied to {count(snapshot.copies, 'other host')}"
    if not snapshot.copies:
        copies = "not copied"
    if snapshot.copies < snapshot.copies_wanted:
        copies += f" of the {snapshot.copies_wanted} wanted" if snapshot.copies else " yet"
    message = f"step {snapshot.step}, {byte_size(snapshot.bytes)}, {copies}"
    if snapshot.copied_step is not None:
        message += f"; a lost host would send the job back to step {snapshot.copied_step}"
    elif snapshot.copies_wanted:
        message += "; a lost host may cost all that is in memory"
    disk = None
    if snapshot.disk:
        step, age = snapshot.disk.first.snapshot.step, max(0.0, now - snapshot.disk.time)
        disk = {"step": step, "path": snapshot.disk.path, "seconds_ago": age}
        written = f"step {step} went to disk {duration(age)} ago"
        message = f"{message}; {written}" if snapshot.bytes else written
    return {**vars(snapshot), "disk": disk, "message": message}


def _chapters(status: JobStatus) -> Iterator[Json]:
    chapters = status.generations
    for chapter, loss in zip(chapters, losses(chapters, _so_far(status)), strict=True):
        yield {
            **{key: value for key, value in vars(chapter).items() if key not in _ONLY_STORED},
            "ending": chapter.ending or None,
            "seconds_lost": loss.seconds,
            "steps_lost": loss.steps,
            "steps_lost_is_estimate": loss.is_estimate,
        }


def _lost(status: JobStatus) -> Json:
    total = totals(status.generations, _so_far(status))
    if looks_stuck(status):
        stalled = status.stuck.seconds if status.stuck else status.step_age or 0
        total = replace(total, seconds_lost=total.seconds_lost + stalled)
    time = f"{'at least ' if total.is_partial else ''}{duration(total.seconds_lost)}"
    steps = f"{'about ' if total.steps_are_estimated else ''}{total.steps_lost}"
    if is_bound := total.steps_are_unknown or total.is_partial:
        steps = f"at least {total.steps_lost}" if total.steps_lost else "unknown"
    percent = "unknown"
    # Nothing shows that a run which has failed before any step did any work at all.
    failed_unseen = status.phase is Phase.FAILED and not any(c.stepped for c in status.generations)
    share = None if failed_unseen else goodput(total, status.ended or status.time)
    if share is not None:
        percent = f"{'at most ' if is_bound else ''}{share:.1%}"
    return {
        "seconds": total.seconds_lost,
        "steps": None if steps == "unknown" else total.steps_lost,
        "goodput": share,
        "is_partial": total.is_partial,
        "text": {"seconds": time, "steps": steps, "goodput": percent},
    }


def _so_far(status: JobStatus) -> float | None:
    return None if status.phase.is_final else status.time


def host_groups(hosts: Iterable[Json]) -> list[Json]:
    """Hosts that are doing the same, with their names folded. The exceptions come first."""
    names: dict[str, list[str]] = defaultdict(list)
    for host in hosts:
        is_usual = host["state"] == HostState.ACTIVE and host["stage"]
        names[host["stage"] if is_usual else host["state"]].append(host["id"])
    in_order = sorted(names, key=lambda doing: (doing == HostState.SPARE, len(names[doing])))
    return [{"doing": d, "count": len(names[d]), "names": folded(names[d])} for d in in_order]


def rank_json(host: HostView, rank: RankView, mesh: Mesh) -> Json:
    indices = [each.index for each in host.accelerators] or range(host.devices)
    worker = rank.worker
    return {
        "rank": rank.rank,
        "host": host.id,
        "local_rank": rank.local_rank,
        "state": rank.state.value,
        "pid": worker and worker.pid,
        "called_init": worker and (worker.called_init or worker.report is not None),
        "devices": [
            {"index": indices[device], "coords": mesh.coords(position)}
            for device, position in zip(rank.devices, rank.positions, strict=False)
        ],
        "report": _report(worker.report) if worker and worker.report else None,
    }


def _host(host: HostView) -> Json:
    return {
        "id": host.id,
        "state": host.state.value,
        "stage": host.stage and host.stage.value,
        "topology": host.topology,
        "devices": host.devices,
        "accelerators": [dict(vars(accelerator)) for accelerator in host.accelerators],
    }


def _report(report: Report) -> Json:
    return {
        "runtime": report.runtime.value,
        "backend": report.backend,
        "seconds": report.seconds,
        "groups": [dict(vars(group)) for group in report.groups],
    }
