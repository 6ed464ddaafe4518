"""Catching up from the agents, when the store was restored from a backup and the job has moved on.

Each agent says in its Join what it knows. While some know more than we do, we take no stream, so
the workers go on as they would with no coordinator. Their assignments add up to the plan.
"""

from __future__ import annotations

from dataclasses import replace

from meshcoord_coordinator.core import halting
from meshcoord_coordinator.core.derived import derive
from meshcoord_coordinator.core.state import CatchUp, Gathering, Job
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_coordinator.placement.topology import domain_of
from meshcoord_protocol.agent import KnownState
from meshcoord_protocol.job import Assignment, Host, Layout, Phase
from meshcoord_protocol.storage import Plan, Slot


def is_behind(job: Job, known: KnownState) -> bool:
    """Whether an agent has heard of something that the job's record doesn't have."""
    record = job.record
    if record.outcome or known.generation < record.generation:
        return False
    return known.generation > record.generation or bool(known.assignment and not record.rendezvous)


def on_claim(transition: Transition, host: Host, known: KnownState) -> None:
    job, now = transition.job, transition.now
    if not job.catch_up or known.generation > job.catch_up.generation:
        job.catch_up = CatchUp(known.generation, now + job.host_timeout)
    if not job.is_member(host):
        transition.store(replace(host, finished=None))
        job.contact.forget(host.id)
        job.contact.expect(host.id, now, until=now + job.host_timeout)
    claims, ours = job.catch_up.claims, known.assignment
    if ours and ours.generation == job.catch_up.generation and ours.host_rank not in claims:
        claims[ours.host_rank] = host.id, ours
        job.catch_up.deadline = now + job.host_timeout


def proceed(transition: Transition) -> None:
    """End the catching up, once every host of the generation has come or their time is up."""
    job, catch_up = transition.job, transition.job.catch_up
    assert catch_up
    claims = [catch_up.claims[host_rank] for host_rank in sorted(catch_up.claims)]
    is_whole = bool(claims) and all(
        (ours.host_rank, ours.hosts) == (index, len(claims))
        for index, (_, ours) in enumerate(claims)
    )
    if not is_whole and transition.now < catch_up.deadline:
        return

    job.catch_up, transition.change.has_caught_up = None, True
    behind = f"the store was behind the agents, which had reached generation {catch_up.generation}"
    transition.log(EventKind.RESTART, behind)
    # We can't tell whether a generation that isn't whole has started somewhere.
    halting.wait_for_generation(transition, catch_up.generation + (0 if is_whole else 1))
    if claims:
        _take_settings(transition, claims[0][1])
    if is_whole:
        _take_plan(transition, claims)
    job.contact.expect_all(until=transition.now + job.host_timeout)
    transition.resend_orders(job.hosts)


def _take_settings(transition: Transition, assignment: Assignment) -> None:
    record = transition.job.record
    mode = None if assignment.mode is record.spec.mode else assignment.mode
    layout = Layout(mode, assignment.mesh if assignment.mesh_was_replaced else None)
    transition.update(layout=layout, restarts=max(record.restarts, assignment.restarts))


def _take_plan(transition: Transition, claims: list[tuple[str, Assignment]]) -> None:
    job, first = transition.job, claims[0][1]
    hosts = [job.hosts[name] for name, _ in claims]
    slots = tuple(Slot(host.id, host.devices, host.topology, domain_of(host)) for host in hosts)
    job.plan = transition.change.plan = Plan(first.mesh, first.mode, slots)
    job.gathering = Gathering()
    transition.enter(Phase.STARTING)
    transition.update(rendezvous=first.rendezvous, strict=any(host.strict for host in hosts))
    derive(job)
