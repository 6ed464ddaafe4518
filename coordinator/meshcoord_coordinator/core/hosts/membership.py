"""Hosts that join, leave, are lost or are sent away."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

from meshcoord_coordinator.core import halting
from meshcoord_coordinator.core.checks import checking
from meshcoord_coordinator.core.hosts.admission import detected_hosts, shortfall
from meshcoord_coordinator.core.hosts.machines import warning_about
from meshcoord_coordinator.core.hosts.selection import why_set_aside
from meshcoord_coordinator.core.snapshots import disk
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_coordinator.core.wait_reasons import drift_from_plan, waiting_reason
from meshcoord_protocol.agent import Health, Notice, Refusal, Urgency
from meshcoord_protocol.errors import EXIT_STOPPED, NotFound
from meshcoord_protocol.failure import Failure
from meshcoord_protocol.job import Host, Outcome, Phase
from meshcoord_protocol.limits import check_name
from meshcoord_protocol.storage import Ending
from meshcoord_protocol.text import count, did_you_mean, listed, named_ranks, one_line

_DRAINED = Outcome(Phase.STOPPED, EXIT_STOPPED, "an operator drained this host", is_hosts_only=True)
# Agents are remembered in case they miss the news, and come back.
_MOST_DRAINED = 1024
# However closely joins follow each other, they hold up a start for at most this many last calls.
_LONGEST_GATHERING = 10
# Past this many, hosts that join a new job get no event or answer of their own, but share the next.
_BURST_HOSTS = 256


def attach(transition: Transition, host: Host) -> None:
    """Take a new stream from a host that `admission.admit` has let in."""
    job = transition.job
    if host.id in job.hosts and not job.is_member(host):
        remove(transition, host.id, EventKind.LOST, "a new agent took its id")
    if host.id not in job.hosts and host.agent_id in job.record.drained:
        transition.send([host.id], _DRAINED)
        return
    if host.devices_are_detected and job.plan is None:
        for other in list(takewhile(lambda h: h.devices < host.devices, detected_hosts(job))):
            refuse(transition, other.id, shortfall(other, host))

    known = job.hosts.get(host.id)
    is_in_burst = not known and job.plan is None and len(job.hosts) >= _BURST_HOSTS
    if not known:
        if not is_in_burst:
            devices = count(host.devices, "device")
            transition.log(EventKind.JOINED, f"{host.id} at {host.address}, {devices}")
        for line in drift_from_plan(job, host):
            transition.log(EventKind.WARNING, line)
        _announce_soon(transition)
    if not known and job.values and _is_relaunch(job):
        job.gathering.is_relaunch = True
        transition.send([host.id], Notice(_inheritance(job)))
    if not job.is_active(host.id):
        _extend_last_call(transition)
    if host.node_rank is not None:
        job.contact.node_ranks[host.node_rank] = host.id
    if known:
        # We know these better than the Join does, which is as old as the agent.
        host = replace(host, finished=known.finished, accelerators=known.accelerators)
        host = replace(host, unkillable=known.unkillable, hardware_error=known.hardware_error)
        host = replace(host, is_checked=known.is_checked, failed_check=known.failed_check)
    elif host.finished is not None:
        host = replace(host, finished=None)
    transition.store(host)
    job.contact.forget(host.id)
    if not known:
        warn_of_sharing(transition, [host])
    if is_in_burst:
        transition.change.can_wait = True
    else:
        transition.resend_orders([host.id])


def _is_relaunch(job: Job) -> bool:
    """Whether none of the agents that had the run's ranks is in contact."""
    had_ranks = job.plan.host_ranks if job.plan else ()
    is_there = (host in job.hosts and host not in job.contact.absent for host in had_ranks)
    return job.gathering.is_relaunch or not any(is_there)


def _inheritance(job: Job) -> str:
    name = job.record.job
    return (
        f"this host joins an earlier run of job {name}, and gets the values that it has decided: "
        f"{listed(sorted(job.values))}. For a new run, use `coordinator stop {name}` first."
    )


def warn_of_sharing(transition: Transition, hosts: Iterable[Host]) -> None:
    """All hosts hear of the first such spare. Each later one hears only of itself."""
    job = transition.job
    if not job.plan or job.record.phase is Phase.WAITING:
        return
    for spare in (host for host in hosts if host.id not in job.plan.host_ranks):
        if warning := warning_about(job, spare):
            told = [spare.id] if job.has_warned_of_sharing else job.hosts
            transition.send(told, Notice(f"warning: {warning}"))
            if not job.has_warned_of_sharing:
                job.has_warned_of_sharing = True
                transition.log(EventKind.WARNING, warning)
                return


def tick(transition: Transition) -> None:
    job = transition.job
    for host in [host for host, until in job.kept_out.items() if until <= transition.now]:
        del job.kept_out[host]
        _extend_last_call(transition)
    if job.gathering.announce_at is not None and job.gathering.announce_at <= transition.now:
        job.gathering.announce_at = None
        if len(job.hosts) > _BURST_HOSTS:
            transition.log(EventKind.WAITING, waiting_reason(job))
        transition.resend_orders(job.hosts)


def update_health(transition: Transition, name: str, health: Health) -> None:
    """Take what a host says of its accelerators' faults, and of those that have cleared."""
    job, host = transition.job, transition.job.hosts[name]
    faults = {each.id: one_line(each.fault) for each in health.unhealthy}
    checked = tuple(replace(each, fault=faults.get(each.id, "")) for each in host.accelerators)
    if checked == host.accelerators:
        return
    transition.store(host := replace(host, accelerators=checked))
    if host.first_faulty:
        transition.log(EventKind.WARNING, f"{name}: {why_set_aside(job, host)}")
    else:
        transition.log(EventKind.HEALTHY, f"{name}: its devices have no fault any more")
    if not job.is_active(name):
        transition.resend_orders([name])  # The reason that it is given for waiting has changed.


def update_unkillable(transition: Transition, name: str, why: str) -> None:
    """Give up a host whose workers outlast SIGKILL, or take it back now that they have gone."""
    job = transition.job
    transition.store(replace(job.hosts[name], unkillable=why))
    if why:
        transition.log(EventKind.LOST, f"{name}: {why}")
        if cause := job.record.cause:
            why = one_line(f"{why}. Before that, {cause}")
        _retire(transition, halting.loss(job, name, why, preempted=False))
    else:
        transition.log(EventKind.HEALTHY, f"{name}: its old workers have gone")
        _extend_last_call(transition)
    transition.resend_orders([name])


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
    disk.on_leaving(transition.job, host)
    remove(transition, host, EventKind.LEFT, halting.SIGNALLED)
    # Hosts that were lost may come back. Once the last has left, nobody is waiting for that.
    transition.is_deserted = not transition.job.hosts


def dismiss_drained_hosts(transition: Transition) -> None:
    if drained := set(transition.job.record.drained):
        for host in [host for host in transition.job.hosts.values() if host.agent_id in drained]:
            _dismiss(transition, host.id)


def refuse(transition: Transition, host: str, why: str) -> None:
    transition.send([host], Refusal(why))
    remove(transition, host, EventKind.REFUSED, " ".join(why.split()))


def remove(
    transition: Transition, host: str, kind: EventKind, why: str, peers_confirm: bool = False
) -> None:
    job = transition.job
    ranks = job.plan.ranks_of(host) if job.plan and host in job.plan.host_ranks else ()
    transition.log(kind, f"{host}: {why}" + (f"; it had {named_ranks(ranks)}" if ranks else ""))
    loss = halting.loss(job, host, why, preempted=kind is EventKind.LEFT)
    _retire(transition, replace(loss, peers_confirm=peers_confirm))
    others = tuple(each for each in job.record.drained_hosts if each != host)
    drained = (*others, host)[-_MOST_DRAINED:] if ranks and kind is EventKind.DRAINED else others
    if drained != job.record.drained_hosts:
        transition.update(drained_hosts=drained)
    if (gone := job.hosts.pop(host)).hardware_error or gone.failed_check:
        job.kept_out.pop(host, None)  # It may come back repaired.
    if job.record.submission:  # The next pod of its index may well be on another node.
        transition.update(blamed=tuple(each for each in job.record.blamed if each != host))
        job.kept_out.pop(host, None)
    job.snapshots.forget(host)
    checking.on_removal(job, host)
    job.contact.forget(host)
    transition.change.hosts[host] = None
    _announce_soon(transition)


def _retire(transition: Transition, loss: Failure) -> None:
    """End a host's part in the generation, which fails if it still needed the host."""
    job, host = transition.job, loss.host
    if not job.is_active(host):
        return
    if host in job.host_progress.unfinished and host in job.host_progress.unhalted:
        silent_for = transition.now - job.contact.absent.get(host, transition.now)
        halting.fail(transition, loss, Urgency.PROMPT, unnoticed_for=silent_for)
    transition.update(retired=(*job.record.retired, host))
    job.host_progress.stop_waiting_for(host)
    job.host_progress.unstarted.discard(host)


def _dismiss(transition: Transition, host: str) -> None:
    job = transition.job
    is_last = len(job.hosts) == 1
    if not (is_last and job.record.spec.has_snapshot_dir):  # Or else it has a snapshot to write.
        transition.send([host], _DRAINED)
        remove(transition, host, EventKind.DRAINED, "an operator asked")
    if is_last:
        transition.update(ending=Ending.STOP, stop_reason="an operator drained its last host")


def _extend_last_call(transition: Transition) -> None:
    job, last_call = transition.job, transition.job.record.spec.last_call
    if job.gathering.last_call_ends is None:
        job.gathering.first_join_at = transition.now
    latest = job.gathering.first_join_at + _LONGEST_GATHERING * last_call
    job.gathering.last_call_ends = min(transition.now + last_call, latest)


def _announce_soon(transition: Transition) -> None:
    job = transition.job
    if job.record.phase is Phase.WAITING and job.gathering.announce_at is None:
        # The pause grows with the audience, which keeps the cost of a join constant.
        job.gathering.announce_at = transition.now + 0.1 + len(job.hosts) / 50
