"""From enough hosts to a running generation, and on to a larger one if more hosts come."""

from __future__ import annotations

from meshcoord_coordinator.core import membership
from meshcoord_coordinator.core.admission import odd_hosts
from meshcoord_coordinator.core.barrier import Barrier
from meshcoord_coordinator.core.drift import drift
from meshcoord_coordinator.core.failures import halting
from meshcoord_coordinator.core.host_progress import Roll
from meshcoord_coordinator.core.orders import other_roles, outside_address
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Turn
from meshcoord_coordinator.core.wait_reasons import waiting_reason
from meshcoord_coordinator.placement.axis_spans import reaches
from meshcoord_coordinator.placement.plan import place
from meshcoord_protocol.agent import HostStatus, Stage
from meshcoord_protocol.errors import EXIT_FAILED, EXIT_STOPPED, UsageError
from meshcoord_protocol.job import Phase
from meshcoord_protocol.storage import Plan
from meshcoord_protocol.text import count


def start_or_wait(turn: Turn) -> None:
    job, spec = turn.job, turn.job.record.spec
    if job.record.stopping:
        return halting.end_as_stopped(turn)
    if turn.is_deserted and not job.plan:
        return halting.end(
            turn, Phase.STOPPED, EXIT_STOPPED, "every host left before it had started"
        )
    if turn.is_deserted or not (job.hosts or job.plan):
        return halting.end(turn, Phase.FAILED, EXIT_FAILED, "every host has gone")
    out_of_time = job.give_up_at is not None and job.give_up_at <= turn.now
    if out_of_time:
        job.gather_until = None
    try:
        plan = _plan_worth_starting(turn)
    except UsageError as misfit:
        return halting.end(turn, Phase.FAILED, misfit.exit_code, str(misfit))
    if plan:
        _start(turn, plan)
    elif job.give_up_at is None:
        job.give_up_at = turn.now + spec.join_timeout
        turn.note("waiting", waiting_reason(job))
        turn.tell(job.hosts)
    elif out_of_time:
        halting.end(
            turn,
            Phase.FAILED,
            EXIT_FAILED,
            f"gave up after {spec.join_timeout:g} s of {waiting_reason(job)}.\n"
            "Start the missing agents sooner, or raise --join-timeout.",
        )
    return None


def proceed(turn: Turn, hosts_have_gathered: bool) -> None:
    """For a generation that has a plan, and isn't halting."""
    job = turn.job
    if job.record.phase is Phase.STARTING and not job.roll.unstarted:
        turn.update(phase=Phase.RUNNING)
        turn.note("running", "every host has started its workers")
        turn.lap("starting")
    if not job.roll.uninitialized:
        turn.lap("initializing")
        job.lap_began = None
    if not job.roll.unfinished:
        halting.end_as_succeeded(turn)
    elif hosts_have_gathered:
        _grow(turn)


def call_roll(job: Job, plan: Plan) -> None:
    job.roll = Roll(filter(job.is_active, plan.host_ranks))
    for host in job.hosts.values():
        if host.finished == job.record.generation:
            job.roll.hear(host.id, HostStatus(host.finished, Stage.FINISHED))
    if job.record.halt:
        # Without a halt, they can only have gone after finishing.
        job.roll.unfinished.update(job.record.retired)
    job.barrier = Barrier(job.record.generation, plan.world_size)
    planned = [job.hosts[host] for host in plan.host_ranks if host in job.hosts]
    job.warnings = (*(r.warning for r in reaches(plan, job.hosts) if r.warning), *drift(planned))
    job.other_roles = other_roles(plan, planned)
    job.is_strict = any(host.strict for host in planned)
    job.outside_address = outside_address(planned)
    job.not_per_device = max((host.not_per_device for host in job.hosts.values()), default="")


def _plan_worth_starting(turn: Turn) -> Plan | None:
    """While hosts are still joining, one that a further host could not improve."""
    job, spec = turn.job, turn.job.record.spec
    gathering = job.gather_until is not None
    expected = spec.nnodes + (0 if job.plan else spec.spares)
    if len(job.hosts) < (expected if gathering else spec.fewest_hosts):
        return None
    if job.plan is None:
        for host, why in odd_hosts(job):
            membership.refuse(turn, host, why)
    plan = _plan(job)
    if plan and gathering and job.plan is None:
        return None if any(job.doubt_about(job.hosts[host]) for host in plan.host_ranks) else plan
    return plan


def _plan(job: Job) -> Plan | None:
    # A host keeps its slot while it has time to come back, but isn't given one while away.
    planned = job.plan.host_ranks if job.plan else {}
    eligible = [h for h in job.hosts.values() if h.id not in job.absent or h.id in planned]
    doubtful = {host.id for host in eligible if job.doubt_about(host)}
    return place(job.record.wanted, eligible, job.plan, doubtful)


def _start(turn: Turn, plan: Plan) -> None:
    job = turn.job
    for name in job.plan.host_ranks if job.plan else ():
        benched = name in job.hosts and name not in plan.host_ranks
        if benched and (doubt := job.doubt_about(job.hosts[name])):
            turn.note("warning", f"{name} is set aside: {doubt}")
    if plan != job.plan:
        job.plan = turn.change.plan = plan
    job.give_up_at = job.announce_at = job.gather_until = None
    turn.update(phase=Phase.STARTING)
    turn.lap("waiting")
    known = job.warnings
    call_roll(job, plan)
    for warning in job.warnings:
        if warning not in known:
            turn.note("warning", warning)
    hosts = count(len(plan.slots), "host")
    turn.note("starting", f"mesh {plan.mesh}, {plan.mode}, on {hosts}, plan {plan.digest[:12]}")
    turn.tell(job.hosts)


def _grow(turn: Turn) -> None:
    job = turn.job
    assert job.plan
    size = len(job.plan.slots)
    # Once a host has finished, the job is too near its end to be worth a restart.
    if size < job.record.spec.nnodes and len(job.roll.unfinished) == size:
        larger = _plan(job)
        if larger and len(larger.slots) > size:
            halting.restart(turn, f"to grow from {size} to {len(larger.slots)} hosts")
