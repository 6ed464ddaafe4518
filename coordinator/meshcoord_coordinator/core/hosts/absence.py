"""When a host that is out of contact is lost.

Silence doesn't show that its workers have stopped: its network may come back, or the fault may be
in our own. So a host is kept past its --host-timeout for as long as losing it would gain nothing.
It is lost before that time if the other hosts' workers have lost it too.
"""

from __future__ import annotations

from collections.abc import Sequence

from meshcoord_coordinator.core.hosts import membership
from meshcoord_coordinator.core.hosts.selection import best_plan
from meshcoord_coordinator.core.inputs import Detached
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.agent import Urgency
from meshcoord_protocol.text import folded

# For hosts that have all fallen silent. Nobody is known to wait for them, so this can be long.
CUT_OFF_SECONDS = 24 * 3600.0
# An agent whose stream a proxy has closed is back within this time.
_REDIAL_SECONDS = 2.0


def detach(transition: Transition, broken: Detached) -> None:
    """Start the --host-timeout of a host whose stream has broken."""
    job, contact = transition.job, transition.job.contact
    if broken.host in contact.absent:
        return
    if broken.silent_for is None:
        contact.hung_up.add(broken.host)
    else:
        contact.silent.add(broken.host)
    if broken.is_proxied:
        contact.proxied.add(broken.host)
    since = transition.now - (broken.silent_for or 0)
    contact.expect(broken.host, since, until=since + job.host_timeout)


def on_return(transition: Transition, host: str) -> None:
    """Give the others a new --host-timeout, if this host's return shows that a network has mended.

    Hosts then come back in no order, and a spare that is first must not take the others' places.
    """
    job, contact = transition.job, transition.job.contact
    is_first_back, is_overdue = len(contact.absent) == len(job.hosts), host not in contact.due
    # A proxy that keeps recycling streams must not keep a dead host's time from running out.
    if is_overdue or (is_first_back and host not in contact.hung_up):
        contact.expect_all(until=transition.now + job.host_timeout)
    if is_overdue or is_first_back:
        contact.hung_up -= contact.proxied  # It was the proxy that hung up, and not their agents.


def review(transition: Transition) -> None:
    """Lose the absent hosts that are no longer worth keeping."""
    job, contact = transition.job, transition.job.contact
    _lose_confirmed(transition)
    was_keeping, contact.give_up_at = contact.give_up_at is not None, None
    if not (overdue := contact.overdue):
        return
    if _may_be_cut_off(job) and _can_go_on(job):
        patience = CUT_OFF_SECONDS
    else:
        _lose(transition, [host for host in overdue if not _may_be_training(job, host)])
        overdue, patience = contact.overdue, job.record.spec.join_timeout
        if job.record.halt or (overdue and _can_do_without(job)):
            _lose(transition, overdue)
    if not (overdue := contact.overdue):
        return

    # While rank 0 makes steps, so do the ranks that we can't hear.
    progress = job.host_progress
    last_sign = max(contact.absent[host] for host in overdue) + job.host_timeout
    if progress.progress:
        last_sign = max(last_sign, progress.progress_at)
    if transition.now >= last_sign + patience:
        _lose(transition, overdue)
        job.gathering.give_up_at = transition.now  # The wait for a replacement has been spent.
        return
    contact.give_up_at = last_sign + patience
    if not was_keeping:
        why = "can't be reached. Nothing could take over, so the workers are left alone"
        transition.log(EventKind.WARNING, f"{folded(overdue)} {why}")


def lose_hung_up(transition: Transition) -> None:
    """A closed stream alone may be a blip, but now a worker has failed too."""
    contact = transition.job.contact
    if contact.redials_end is not None:
        return  # Or each of a large job's returning hosts would cost a pass over them all.
    for host in sorted(contact.hung_up):
        back_by = contact.absent[host] + _REDIAL_SECONDS
        if contact.has_died(host) or transition.now >= back_by:
            membership.remove(transition, host, EventKind.LOST, "its connection closed")
        else:
            contact.redials_end = max(back_by, contact.redials_end or 0)


def _lose_confirmed(transition: Transition) -> None:
    """Lose the silent hosts at once, if nothing else explains why workers have lost their peers."""
    job, cause = transition.job, transition.job.record.cause
    if not cause or job.record.halt is Urgency.GRACEFUL:
        return
    silent = sorted(job.contact.silent & job.host_progress.unhalted)
    # A rack's hosts fall silent together, and are noticed one after another.
    if not silent or not (cause.lost_peer or cause.peers_confirm):
        return
    failures = (status.failure for status in job.host_progress.statuses.values())
    if any(failure and failure.lost_peer for failure in failures) and _can_do_without(job):
        for host in silent:
            seconds = transition.now - job.contact.absent[host]
            why = f"no contact for {seconds:.0f} s, and the other hosts' workers had lost a peer"
            membership.remove(transition, host, EventKind.LOST, why, peers_confirm=True)


def _may_be_cut_off(job: Job) -> bool:
    """Whether a fault in our own link would explain all that we see."""
    if job.disk.leavers:
        return False  # We still hear them.
    contact, is_silent = job.contact, False
    for host in job.hosts.values():
        if host.address == host.coordinator_address and host.id not in contact.proxied:
            if job.is_active(host.id):
                return False  # It is on our machine, so its workers would be cut off with us.
        elif host.id not in contact.absent or contact.has_died(host.id):
            return False
        else:
            is_silent = True
    return is_silent


def _can_go_on(job: Job) -> bool:
    """Whether the workers should be training, or saving on an order that has reached them."""
    is_saving = job.record.halt is Urgency.GRACEFUL and job.host_progress.held_at is not None
    return is_saving or not job.record.halt


def _may_be_training(job: Job, host: str) -> bool:
    is_needed = job.is_active(host) and host in job.host_progress.unfinished
    return is_needed and not job.contact.has_died(host)


def _can_do_without(job: Job) -> bool:
    """Whether the hosts that are in contact are enough for a plan."""
    if job.hosts_at_hand < job.record.spec.fewest_hosts:
        return False
    return bool(best_plan(job, without=job.contact.absent))


def _lose(transition: Transition, hosts: Sequence[str]) -> None:
    job = transition.job
    for host in hosts:
        seconds = max(job.host_timeout, int(transition.now - job.contact.absent[host]))
        membership.remove(transition, host, EventKind.LOST, f"no contact for {seconds:g} s")
