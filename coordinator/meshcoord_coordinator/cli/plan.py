"""`coordinator plan`: the plan that a coordinator would make, with no cluster."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshcoord_common.reports.status_json import describe
from meshcoord_common.schedulers import detect
from meshcoord_common.schedulers.hostfile import read_hostfile
from meshcoord_common.schedulers.hostlist import expand
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.placement.axis_spans import axis_spans
from meshcoord_coordinator.placement.plan import place
from meshcoord_coordinator.views.status import host_views, summary
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Host, JobSpec, Mode
from meshcoord_protocol.mesh import INFERRED, Mesh
from meshcoord_protocol.storage import Record
from meshcoord_protocol.text import count


def list_hosts(
    hostfile: Path | None,
    hostlist: str | None,
    from_env: bool,
    devices: int | None,
    say: Callable[[str], None],
) -> list[Host]:
    if [hostfile is not None, hostlist is not None, from_env].count(True) != 1:
        raise UsageError("give one of --hostfile, --hosts and --from-env.")
    if hostfile:
        return read_hostfile(hostfile, devices)
    if hostlist is not None:
        names = expand(hostlist, "--hosts")
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise UsageError(f"--hosts names {repeated[0]} more than once.")
        return [Host(name, name, 1 if devices is None else devices) for name in names]

    if not (cluster := detect(os.environ)):
        raise UsageError(
            "--from-env, but no variable of Open MPI, Slurm, a TPU, Kubernetes or XRT is set."
        )
    if not cluster.hosts:
        raise UsageError(f"{cluster.source} doesn't say how many hosts there are. {cluster.advice}")
    say(f"{count(len(cluster.hosts), 'host')}, from {cluster.source}")
    counts = cluster.devices or (1,) * len(cluster.hosts)
    return [
        Host(name, name, each if devices is None else devices)
        for name, each in zip(cluster.hosts, counts, strict=True)
    ]


def plan_json(hosts: list[Host], mesh: Mesh, mode: Mode, nnodes: int | None) -> dict[str, Any]:
    if nnodes is None:
        nnodes = _hosts_needed(hosts, mesh)
    spec = JobSpec(nnodes, mesh, mode=mode)
    if not (plan := place(spec, hosts)):
        raise UsageError(f"--nnodes is {nnodes}, but only {len(hosts)} hosts were given.")
    job = Job(0, Record("plan", "", 0, spec), plan, {host.id: host for host in hosts})
    status = describe(replace(summary(job, 0), hosts=tuple(host_views(job))))
    found = axis_spans(plan, job.hosts)
    return {key: status[key] for key in ("mesh", "mode", "digest", "hosts", "ranks")} | {
        "axes": {span.axis: {"within": span.within, "crosses": span.crosses} for span in found},
        "warnings": [span.warning for span in found if span.warning],
    }


def _hosts_needed(hosts: list[Host], mesh: Mesh) -> int:
    """How many hosts to plan: all, unless a fixed mesh takes only some of a set of equal ones."""
    sizes = {host.devices for host in hosts}
    if INFERRED not in mesh.shape and len(sizes) == 1 and mesh.size % (each := sizes.pop()) == 0:
        return min(len(hosts), mesh.size // each)
    return len(hosts)
