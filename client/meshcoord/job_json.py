"""A job's status as the JSON that `status` and `plan` print."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from meshcoord.verdict_json import cause_json
from meshcoord_protocol.job import Mode, Progress, Report, devices_of_worker, ranks_of_host
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.operator import HostView, JobStatus

Json = dict[str, Any]


def describe(status: JobStatus) -> Json:
    # Workers know best: init(mesh=) may have replaced the default.
    reports = (worker.report for host in status.hosts for worker in host.workers if worker.report)
    mesh = next((report.mesh for report in reports), status.mesh)
    return {
        **summarize(replace(status, mesh=mesh)),
        "hosts": [_host(host) for host in status.hosts],
        "ranks": [rank for host in status.hosts for rank in _ranks(host, mesh, status.mode)],
    }


def summarize(status: JobStatus) -> Json:
    return {
        "job": status.job,
        "run_id": status.run_id,
        "phase": status.phase.value,
        "reason": status.reason,
        "generation": status.generation,
        "restarts": status.restarts,
        "max_restarts": status.spec.max_restarts,
        "runtime": status.spec.runtime.value,
        "device": status.spec.device.value,
        "mode": status.mode.value,
        "mesh": {axis.name: axis.size for axis in status.mesh.axes},
        "digest": status.digest or None,
        "cause": status.verdict and cause_json(status.verdict),
        "progress": status.progress and _progress(status.progress),
    }


def _progress(progress: Progress) -> Json:
    return {"step": progress.step, "steps_per_second": progress.steps_per_second}


def _ranks(host: HostView, mesh: Mesh, mode: Mode) -> Iterator[Json]:
    if host.first_device is None:
        return
    workers = {worker.local_rank: worker for worker in host.workers}
    indices = [each.index for each in host.accelerators] or range(host.devices)
    for local_rank, rank in enumerate(
        ranks_of_host(mode, host.host_rank, host.first_device, host.devices)
    ):
        worker = workers.get(local_rank)
        report = worker.report if worker else None
        owned = devices_of_worker(mode, local_rank, host.devices)
        positions = report.positions if report else [host.first_device + each for each in owned]
        yield {
            "rank": rank,
            "host": host.id,
            "local_rank": local_rank,
            "pid": worker and worker.pid,
            "devices": [
                {"index": indices[device], "coords": mesh.coords(position)}
                for device, position in zip(owned, positions, strict=False)
            ],
            "report": report and _report(report),
        }


def _host(host: HostView) -> Json:
    return {
        "id": host.id,
        "state": host.state.value,
        "topology": host.topology,
        "devices": host.devices,
        "accelerators": [asdict(accelerator) for accelerator in host.accelerators],
    }


def _report(report: Report) -> Json:
    return {
        "runtime": report.runtime.value,
        "backend": report.backend,
        "seconds": report.seconds,
        "groups": [asdict(group) for group in report.groups],
    }
