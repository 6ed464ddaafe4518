"""From enough hosts to a running generation, and on to a larger one if more hosts come."""

from __future__ import annotations

from meshcoord_coordinator.core import membership
from meshcoord_coordinator.core.admission import odd_hosts
from meshcoord_coordinator.core.barrier import Barrier
from meshcoord_coordinator.core.drift import drift
from meshcoord_coordinator.core.failures import halting
from meshcoord_coordinator.core.host_progress import HostProgress
from meshcoord_coordinator.core.orders import other_roles, outside_address
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Transition
from meshcoord_coordinator.core.wait_reasons import waiting_reason
from meshcoord_coordinator.placement.axis_spans import axis_spans
from meshcoord_coordinator.placement.plan import place
from meshcoord_protocol.agent import HostStatus, Stage
from meshcoord_protocol.errors import EXIT_FAILED, EXIT_STOPPED, UsageError
from meshcoord_protocol.job import Phase
from meshcoord_protocol.storage import Plan
from meshcoord_protocol.text import count


def start_or_wait(transition: Transition) -> None:
    job, spec = transition.job, transition.job.record.spec
    if job.record.stopping:
        return halting.end_as_stopped(transition)
    if transition.is_deserted and not job.plan:
        return halting.end(
            transition, Phase.STOPPED, EXIT_STOPPED, "every host left before it had started"
        )
    if transition.is_deserted or not (job.hosts or job.plan):
        return halting.end(transition, Phase.FAILED, EXIT_FAILED, "every host has gone")
    out_of_time = job.give_up_at is not None and job.give_up_at <= transition.now
    if out_of_time:
        job.gather_until = None
    try:
        plan = _plan_worth_starting(transition)
    except UsageError as misfit:
        return halting.end(transition, Phase.FAILED, misfit.exit_code, str(misfit))
    if plan:
        _start(transition, plan)
    elif job.give_up_at is None:
        job.give_up_at = transition.now + spec.join_timeout
        transition.note("waiting", waiting_reason(job))
        transition.resend_orders(job.hosts)
    elif out_of_time:
        halting.end(
            transition,
            Phase.FAILED,
            EXIT_FAILED,
            f"gave up after {spec.join_timeout:g} s of {waiting_reason(job)}.\n"
            "Start the missing agents sooner, or raise --join-timeout.",
        )
    return None


def proceed(transition: Transition, hosts_have_gathered: bool) -> None:
    """For a generation that has a plan, and isn't halting."""
    job = transition.job
    if job.record.phase is Phase.STARTING and not job.host_progress.unstarted:
        transition.update(phase=Phase.RUNNING)
        transition.note("running", "every host has started its workers")
        transition.record_timing("starting")
    if not job.host_progress.uninitialized:
        transition.record_timing("initializing")
        job.lap_began = None
    if not job.host_progress.unfinished:
        halting.end_as_succeeded(transition)
    elif hosts_have_gathered:
        _grow(transition)


def call_roll(job: Job, plan: Plan) -> None:
    job.host_progress = HostProgress(filter(job.is_active, plan.host_ranks))
    for host in job.hosts.values():
        if host.finished == job.record.generation:
            job.host_progress.hear(host.id, HostStatus(host.finished, Stage.FINISHED))
    if job.record.halt:
        # Without a halt, they can only have gone after finishing.
        job.host_progress.unfinished.update(job.record.retired)
    job.barrier = Barrier(job.record.generation, plan.world_size)
    planned = [job.hosts[host] for host in plan.host_ranks if host in job.hosts]
    job.warnings = (*(r.warning for r in axis_spans(plan, job.hosts) if r.warning), *drift(planned))
    job.other_roles = other_roles(plan, planned)
    job.is_strict = any(host.strict for host in planned)
    job.outside_address = outside_address(planned)
    job.not_per_device = max((host.not_per_device for host in job.hosts.values()), default="")


def _plan_worth_starting(transition: Transition) -> Plan | None:
    """While hosts are still joining, one that a further host could not improve."""
    job, spec = transition.job, transition.job.record.spec
    gathering = job.gather_until is not None
    expected = spec.nnodes + (0 if job.plan else spec.spares)
    if len(job.hosts) < (expected if gathering else spec.fewest_hosts):
        return None
    if job.plan is None:
        for host, why in odd_hosts(job):
            membership.refuse(transition, host, why)
    plan = _plan(job)
    if plan and gathering and job.plan is None:
        return None if any(job.why_set_aside(job.hosts[host]) for host in plan.host_ranks) else plan
    return plan


def _plan(job: Job) -> Plan | None:
    # A host keeps its slot while it has time to come back, but isn't given one while away.
    planned = job.plan.host_ranks if job.plan else {}
    eligible = [h for h in job.hosts.values() if h.id not in job.absent or h.id in planned]
    set_aside = {host.id for host in eligible if job.why_set_aside(host)}
    return place(job.record.wanted, eligible, job.plan, set_aside)


def _start(transition: Transition, plan: Plan) -> None:
    job = transition.job
    for name in job.plan.host_ranks if job.plan else ():
        benched = name in job.hosts and name not in plan.host_ranks
        if benched and (why := job.why_set_aside(job.hosts[name])):
            transition.note("warning", f"{name} is set aside: {why}")
    if plan != job.plan:
        job.plan = transition.change.plan = plan
    job.give_up_at = job.announce_at = job.gather_until = None
    transition.update(phase=Phase.STARTING)
    transition.record_timing("waiting")
    known = job.warnings
    call_roll(job, plan)
    for warning in job.warnings:
        if warning not in known:
            transition.note("warning", warning)
    hosts = count(len(plan.slots), "host")
    transition.note(
        "starting", f"mesh {plan.mesh}, {plan.mode}, on {hosts}, plan {plan.digest[:12]}"
    )
    transition.resend_orders(job.hosts)


def _grow(transition: Transition) -> None:
    job = transition.job
    assert job.plan
    size = len(job.plan.slots)
    # Once a host has finished, the job is too near its end to be worth a restart.
    if size < job.record.spec.nnodes and len(job.host_progress.unfinished) == size:
        larger = _plan(job)
        if larger and len(larger.slots) > size:
            halting.restart(transition, f"to grow from {size} to {len(larger.slots)} hosts")
