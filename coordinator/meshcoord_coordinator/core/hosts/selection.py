"""Which of a job's hosts the next plan may use: which are set aside, and which are kept out."""

from __future__ import annotations

import contextlib
from collections.abc import Container

from meshcoord_coordinator.core.hosts.machines import first_on_each, spread_out
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.placement.plan import place
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Host
from meshcoord_protocol.storage import Plan

# A host that has caused this many of the job's recent failures is set aside.
_FAILURES_TO_SET_ASIDE = 2
# The first time for which a host is kept out of an elastic job. Each further failure doubles it.
# Repeated failures may be an outage's doing. A failed trial shows that the job ran without it.
_AFTER_REPEATS_SECONDS, _AFTER_TRIAL_SECONDS = 15.0, 600.0
# Only a reset or a repair helps, after which the host has a new agent, and is sound again.
_AFTER_HARDWARE_SECONDS = 24 * 3600.0
# A host that has run for this long before it fails is still worth having.
_PROVEN_SECONDS = 600.0


def best_plan(job: Job, without: Container[str] = ()) -> Plan | None:
    """The largest plan. Raises UsageError if the mesh can never fit."""
    # A host keeps its slot while it has time to come back, but isn't given one while away.
    planned = job.plan.host_ranks if job.plan else {}
    usable = [
        host
        for host in job.hosts.values()
        if (host.id in planned or host.id not in job.contact.absent)
        and host.id not in without
        and not host.unkillable
    ]
    set_aside = {host.id for host in usable if why_set_aside(job, host)}
    sound = [host for host in usable if host.id not in set_aside]
    if first_on_each(sound)[1]:
        wanted = job.record.wanted
        with contextlib.suppress(UsageError):
            plan = place(wanted, spread_out(sound, planned, wanted.nnodes), job.plan)
            if plan and len(plan.slots) == wanted.nnodes:
                return plan
    if job.kept_out:
        others = [host for host in usable if host.id not in job.kept_out]
        if plan := place(job.record.wanted, others, job.plan, set_aside):
            return plan
    return place(job.record.wanted, usable, job.plan, set_aside)


def why_set_aside(job: Job, host: Host) -> str:
    """Why the host should be used only if no other will do; empty if it is sound."""
    if host.unkillable:
        return host.unkillable
    if faulty := host.first_faulty:
        return f"its device {faulty.index} is unhealthy: {faulty.fault}"
    if host.hardware_error:
        return f"its hardware has failed a worker: {host.hardware_error}"
    if host.failed_check:
        return f"it has failed its check: {host.failed_check}"
    times = job.record.blamed.count(host.id)
    if times >= _FAILURES_TO_SET_ASIDE:
        return f"it was the cause of {times} recent failures"
    return "it failed soon after the job had grown onto it" if host.id in job.kept_out else ""


def has_failed_trial(job: Job) -> bool:
    """Whether the generation's failure is that of a host onto which the job has only just grown."""
    record, cause = job.record, job.record.cause
    if not (record.grew_from and job.plan and record.verdict and cause):
        return False
    is_its_own = not (record.verdict.suspects or cause.kind is FailureKind.HOST_LOST)
    is_new = job.plan.host_ranks[cause.host] >= record.grew_from
    return is_its_own and is_new and job.host_progress.seconds_run < _PROVEN_SECONDS


def keep_out_after_failure(job: Job, host: str, now: float) -> None:
    """Have an elastic job run smaller for a while, rather than use a host that keeps failing."""
    if has_failed_trial(job):
        job.kept_out[host] = now + _AFTER_TRIAL_SECONDS * 2 ** (job.record.blamed.count(host) - 1)
    elif job.host_progress.seconds_run < _PROVEN_SECONDS:
        _keep_out_for_repeats(job, host, now, _AFTER_REPEATS_SECONDS)


def keep_out_for_hardware(job: Job, host: str, now: float) -> None:
    if job.record.spec.is_elastic and (
        job.hosts[host].hardware_error or job.hosts[host].failed_check
    ):
        job.kept_out[host] = max(job.kept_out.get(host, now), now + _AFTER_HARDWARE_SECONDS)


def keep_out_after_takeover(job: Job, now: float) -> None:
    """Start the timers again, which aren't stored."""
    for host in job.hosts:
        if not job.is_active(host):
            _keep_out_for_repeats(job, host, now, _AFTER_TRIAL_SECONDS)
            keep_out_for_hardware(job, host, now)


def _keep_out_for_repeats(job: Job, host: str, now: float, first_seconds: float) -> None:
    doublings = job.record.blamed.count(host) - _FAILURES_TO_SET_ASIDE
    if job.record.spec.is_elastic and doublings >= 0:
        job.kept_out[host] = now + first_seconds * 2**doublings
