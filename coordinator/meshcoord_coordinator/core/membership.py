"""Hosts that join, fall out of contact, leave or are sent away."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from meshcoord_coordinator.core.admission import detected_hosts, shortfall
from meshcoord_coordinator.core.failures import halting
from meshcoord_coordinator.core.transition import Turn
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
_CROWD = 256


def attach(turn: Turn, host: Host) -> None:
    job = turn.job
    if host.id in job.hosts and job.hosts[host.id].agent_id != host.agent_id:
        remove(turn, host.id, "lost", "a new agent took its id")
    if host.id not in job.hosts and host.agent_id in job.record.drained:
        return turn.send([host.id], _DRAINED)
    if host.devices_are_detected and job.plan is None:
        for other in list(takewhile(lambda h: h.devices < host.devices, detected_hosts(job))):
            refuse(turn, other.id, shortfall(other, host))
    is_new = host.id not in job.hosts
    is_in_crowd = is_new and job.plan is None and len(job.hosts) >= _CROWD
    if is_new:
        if not is_in_crowd:
            turn.note("joined", f"{host.id} at {host.address}, {count(host.devices, 'device')}")
        for line in drift_from_plan(job, host):
            turn.note("warning", line)
        _announce_soon(turn)
    if not job.is_active(host.id):
        _await_more(turn)
    if host.node_rank is not None:
        job.node_ranks[host.node_rank] = host.id
    known = job.hosts.get(host.id)
    finished = known.finished if known else None
    turn.store(host if host.finished == finished else replace(host, finished=finished))
    job.absent.pop(host.id, None)
    job.hung_up.discard(host.id)
    turn.change.can_wait = is_in_crowd
    return turn.tell([] if is_in_crowd else [host.id])


def detach(turn: Turn, host: str, silent_for: float | None) -> None:
    job = turn.job
    if host in job.absent:
        return
    if silent_for is None:
        job.hung_up.add(host)
    deadline = turn.now + job.host_timeout - (silent_for or 0)
    later = list(takewhile(lambda other: job.absent[other] > deadline, reversed(job.absent)))
    job.absent[host] = deadline
    for other in reversed(later):
        job.absent.move_to_end(other)


def tick(turn: Turn) -> None:
    job = turn.job
    while job.absent and next(iter(job.absent.values())) <= turn.now:
        remove(turn, next(iter(job.absent)), "lost", f"no contact for {job.host_timeout:g} s")
    if job.announce_at is not None and job.announce_at <= turn.now:
        job.announce_at = None
        if len(job.hosts) > _CROWD:
            turn.note("waiting", waiting_reason(job))
        turn.tell(job.hosts)


def give_up_on_the_dead(turn: Turn) -> None:
    """A closed stream alone may be a blip. With a failed worker too, it is a death."""
    for host in sorted(turn.job.hung_up):
        remove(turn, host, "lost", "its connection closed")


def note_health(turn: Turn, name: str, unhealthy: Sequence[Accelerator]) -> None:
    host, faults = turn.job.hosts[name], {each.id: one_line(each.fault) for each in unhealthy}
    checked = tuple(replace(a, fault=faults.get(a.id, a.fault)) for a in host.accelerators)
    if checked != host.accelerators:
        turn.store(host := replace(host, accelerators=checked))
        turn.note("warning", f"{name}: {turn.job.doubt_about(host)}")


def drain(turn: Turn, name: str) -> None:
    job = turn.job
    check_name("the host id", name)
    if not (host := job.hosts.get(name)):
        hint = did_you_mean(name, job.hosts, "`coordinator status JOB` lists them.")
        raise NotFound(f"job {job.record.job} has no host {name!r}. {hint}")
    if host.agent_id not in job.record.drained:
        turn.update(drained=(*job.record.drained, host.agent_id)[-_MOST_DRAINED:])
    if job.is_active(name) and name in job.roll.unfinished:
        halting.restart(turn, f"an operator is draining {name}")
    else:
        _dismiss(turn, name)


def leave(turn: Turn, host: str) -> None:
    remove(turn, host, "left", halting.SIGNALLED)
    # Hosts that were lost may come back. Once the last has left, nobody is waiting for that.
    turn.is_deserted = not turn.job.hosts


def dismiss_the_drained(turn: Turn) -> None:
    if drained := set(turn.job.record.drained):
        for host in [host for host in turn.job.hosts.values() if host.agent_id in drained]:
            _dismiss(turn, host.id)


def refuse(turn: Turn, host: str, why: str) -> None:
    turn.send([host], Refusal(why))
    remove(turn, host, "refused", " ".join(why.split()))


def remove(turn: Turn, host: str, kind: str, why: str) -> None:
    job = turn.job
    turn.note(kind, f"{host}: {why}")
    if job.is_active(host):
        if host in job.roll.unfinished and host in job.roll.unhalted:
            last_heard = job.absent[host] - job.host_timeout if host in job.absent else turn.now
            halting.fail(turn, halting.loss(job, host, why), Urgency.PROMPT, turn.now - last_heard)
        turn.update(retired=(*job.record.retired, host))
        job.roll.excuse(host)
        job.roll.unstarted.discard(host)
    del job.hosts[host]
    job.absent.pop(host, None)
    job.hung_up.discard(host)
    turn.change.hosts[host] = None
    _announce_soon(turn)


def _dismiss(turn: Turn, host: str) -> None:
    turn.send([host], _DRAINED)
    remove(turn, host, "drained", "an operator asked")
    if not turn.job.hosts:
        turn.update(stopping="an operator drained its last host")


def _await_more(turn: Turn) -> None:
    job, last_call = turn.job, turn.job.record.spec.last_call
    if job.gather_until is None:
        job.gathering_since = turn.now
    latest = job.gathering_since + _LONGEST_GATHERING * last_call
    job.gather_until = min(turn.now + last_call, latest)


def _announce_soon(turn: Turn) -> None:
    job = turn.job
    if job.record.phase is Phase.WAITING and job.announce_at is None:
        # The pause grows with the audience, which keeps the cost of a join constant.
        job.announce_at = turn.now + 0.1 + len(job.hosts) / 50
