"""Hosts that join, fall out of contact, leave or are sent away."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from meshcoord_coordinator.core.admission import detected_hosts, shortfall
from meshcoord_coordinator.core.failures import halting
from meshcoord_coordinator.core.transition import Transition
from meshcoord_coordinator.core.wait_reasons import drift_from_plan, waiting_reason
from meshcoord_protocol.agent import Refusal, Urgency
from meshcoord_protocol.errors import EXIT_STOPPED, NotFound
from meshcoord_protocol.job import Accelerator, Host, Outcome, Phase
from meshcoord_protocol.limits import check_name
from meshcoord_protocol.text import count, did_you_mean, one_line

_DRAINED = Outcome(Phase.STOPPED, EXIT_STOPPED, "an operator drained this host")
# Agents are remembered in case they miss the news, and come back.
_MOST_DRAINED = 1024
# However closely joins follow each other, they hold up a start for at most this many last calls.
_LONGEST_GATHERING = 10
# Past this many, hosts that join a new job get no event or answer of their own, but share the next.
_BURST_HOSTS = 256


def attach(transition: Transition, host: Host) -> None:
    job = transition.job
    if host.id in job.hosts and job.hosts[host.id].agent_id != host.agent_id:
        remove(transition, host.id, "lost", "a new agent took its id")
    if host.id not in job.hosts and host.agent_id in job.record.drained:
        return transition.send([host.id], _DRAINED)
    if host.devices_are_detected and job.plan is None:
        for other in list(takewhile(lambda h: h.devices < host.devices, detected_hosts(job))):
            refuse(transition, other.id, shortfall(other, host))
    is_new = host.id not in job.hosts
    is_in_burst = is_new and job.plan is None and len(job.hosts) >= _BURST_HOSTS
    if is_new:
        if not is_in_burst:
            transition.note(
                "joined", f"{host.id} at {host.address}, {count(host.devices, 'device')}"
            )
        for line in drift_from_plan(job, host):
            transition.note("warning", line)
        _announce_soon(transition)
    if not job.is_active(host.id):
        _extend_gathering(transition)
    if host.node_rank is not None:
        job.node_ranks[host.node_rank] = host.id
    known = job.hosts.get(host.id)
    finished = known.finished if known else None
    transition.store(host if host.finished == finished else replace(host, finished=finished))
    job.absent.pop(host.id, None)
    job.hung_up.discard(host.id)
    transition.change.can_wait = is_in_burst
    return transition.resend_orders([] if is_in_burst else [host.id])


def detach(transition: Transition, host: str, silent_for: float | None) -> None:
    job = transition.job
    if host in job.absent:
        return
    if silent_for is None:
        job.hung_up.add(host)
    deadline = transition.now + job.host_timeout - (silent_for or 0)
    later = list(takewhile(lambda other: job.absent[other] > deadline, reversed(job.absent)))
    job.absent[host] = deadline
    for other in reversed(later):
        job.absent.move_to_end(other)


def tick(transition: Transition) -> None:
    job = transition.job
    while job.absent and next(iter(job.absent.values())) <= transition.now:
        remove(transition, next(iter(job.absent)), "lost", f"no contact for {job.host_timeout:g} s")
    if job.announce_at is not None and job.announce_at <= transition.now:
        job.announce_at = None
        if len(job.hosts) > _BURST_HOSTS:
            transition.note("waiting", waiting_reason(job))
        transition.resend_orders(job.hosts)


def remove_dead_hosts(transition: Transition) -> None:
    """A closed stream alone may be a blip. With a failed worker too, it is a death."""
    for host in sorted(transition.job.hung_up):
        remove(transition, host, "lost", "its connection closed")


def note_health(transition: Transition, name: str, unhealthy: Sequence[Accelerator]) -> None:
    host, faults = transition.job.hosts[name], {each.id: one_line(each.fault) for each in unhealthy}
    checked = tuple(replace(a, fault=faults.get(a.id, a.fault)) for a in host.accelerators)
    if checked != host.accelerators:
        transition.store(host := replace(host, accelerators=checked))
        transition.note("warning", f"{name}: {transition.job.why_set_aside(host)}")


def drain(transition: Transition, name: str) -> None:
    job = transition.job
    check_name("the host id", name)
    if not (host := job.hosts.get(name)):
        hint = did_you_mean(name, job.hosts, "`coordinator status JOB` lists them.")
        raise NotFound(f"job {job.record.job} has no host {name!r}. {hint}")
    if host.agent_id not in job.record.drained:
        transition.update(drained=(*job.record.drained, host.agent_id)[-_MOST_DRAINED:])
    if job.is_active(name) and name in job.host_progress.unfinished:
        halting.restart(transition, f"an operator is draining {name}")
    else:
        _dismiss(transition, name)


def leave(transition: Transition, host: str) -> None:
    remove(transition, host, "left", halting.SIGNALLED)
    # Hosts that were lost may come back. Once the last has left, nobody is waiting for that.
    transition.is_deserted = not transition.job.hosts


def dismiss_drained_hosts(transition: Transition) -> None:
    if drained := set(transition.job.record.drained):
        for host in [host for host in transition.job.hosts.values() if host.agent_id in drained]:
            _dismiss(transition, host.id)


def refuse(transition: Transition, host: str, why: str) -> None:
    transition.send([host], Refusal(why))
    remove(transition, host, "refused", " ".join(why.split()))


def remove(transition: Transition, host: str, kind: str, why: str) -> None:
    job = transition.job
    transition.note(kind, f"{host}: {why}")
    if job.is_active(host):
        if host in job.host_progress.unfinished and host in job.host_progress.unhalted:
            last_heard = (
                job.absent[host] - job.host_timeout if host in job.absent else transition.now
            )
            halting.fail(
                transition,
                halting.loss(job, host, why),
                Urgency.PROMPT,
                transition.now - last_heard,
            )
        transition.update(retired=(*job.record.retired, host))
        job.host_progress.stop_waiting_for(host)
        job.host_progress.unstarted.discard(host)
    del job.hosts[host]
    job.absent.pop(host, None)
    job.hung_up.discard(host)
    transition.change.hosts[host] = None
    _announce_soon(transition)


def _dismiss(transition: Transition, host: str) -> None:
    transition.send([host], _DRAINED)
    remove(transition, host, "drained", "an operator asked")
    if not transition.job.hosts:
        transition.update(stopping="an operator drained its last host")


def _extend_gathering(transition: Transition) -> None:
    job, last_call = transition.job, transition.job.record.spec.last_call
    if job.gather_until is None:
        job.gathering_since = transition.now
    latest = job.gathering_since + _LONGEST_GATHERING * last_call
    job.gather_until = min(transition.now + last_call, latest)


def _announce_soon(transition: Transition) -> None:
    job = transition.job
    if job.record.phase is Phase.WAITING and job.announce_at is None:
        # The pause grows with the audience, which keeps the cost of a join constant.
        job.announce_at = transition.now + 0.1 + len(job.hosts) / 50
