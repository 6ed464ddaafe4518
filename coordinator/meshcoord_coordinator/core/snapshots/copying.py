"""Telling each host where to copy its snapshots. Hosts agree among themselves on which ones."""

from __future__ import annotations

from itertools import cycle

from meshcoord_coordinator.core.hosts.addresses import outside_addresses
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Transition
from meshcoord_coordinator.placement.copy_targets import copy_targets
from meshcoord_protocol.job import Phase
from meshcoord_protocol.snapshots import Copying, Holdings, Peer, neighbours_of

# A review's cost grows with the hosts, and so does the least time between two.
_PAUSE_PER_HOST = 0.0005
_MOST_COMPILE_SOURCES = 16
_NONE = Holdings(0)


def on_holdings(transition: Transition, host: str, holdings: Holdings) -> None:
    inventory = transition.job.snapshots
    earlier = inventory.holdings.get(host, _NONE)
    inventory.holdings[host] = holdings
    is_first = bool(holdings.parts) and not inventory.has_snapshots
    inventory.has_snapshots |= is_first
    before, now = ((h.endpoint, h.flaw, h.wants_compiled) for h in (earlier, holdings))
    if is_first or before != now:
        review_soon(transition)


def on_new_stream(transition: Transition, host: str) -> None:
    transition.job.snapshots.told.pop(host, None)
    review_soon(transition)


def review_soon(transition: Transition) -> None:
    job, inventory = transition.job, transition.job.snapshots
    needs_ports = inventory.has_snapshots or job.record.spec.share_compile_cache
    if needs_ports and inventory.review_at is None:
        inventory.review_at = inventory.reviewed_at + _PAUSE_PER_HOST * len(job.hosts)


def proceed(transition: Transition) -> None:
    """Send the orders that have changed, if a review is due."""
    job, inventory = transition.job, transition.job.snapshots
    record, change = job.record, transition.change
    is_waiting, silent = record.phase is Phase.WAITING, len(job.contact.silent)
    basis = (is_waiting, silent, record.retired, record.drained, record.is_stopping)
    if change.hosts or change.plan or basis != inventory.basis:
        inventory.basis = basis
        review_soon(transition)
    if inventory.review_at is None or transition.now < inventory.review_at:
        return
    inventory.reviewed_at, inventory.review_at = transition.now, None
    inventory.is_retaining = _must_retain(job)
    for host, order in _orders(job).items():
        if inventory.told.get(host) != order:
            inventory.told[host] = order
            transition.send([host], order)


def _orders(job: Job) -> dict[str, Copying]:
    if len(job.hosts) < 2 and not job.snapshots.told:
        return {}  # With no one to talk to, it needs no port.
    holdings, record = job.snapshots.holdings, job.record
    peers = {host: Peer(host, held.endpoint) for host, held in holdings.items() if held.endpoint}
    ranked = {rank: host for host, rank in job.plan.host_ranks.items()} if job.plan else {}
    planned = [job.hosts[host] for host in ranked.values() if job.is_active(host)]
    spares = [job.hosts[host] for host in sorted(peers) if not job.is_active(host)]
    targets = copy_targets(planned, spares, record.spec.copies)

    leaving = _leaving(job)
    in_order = (host.id for host in (*spares, *planned))
    staying = [host for host in in_order if host in peers and host not in leaving]
    stand_ins = cycle(staying)
    for host in sorted(leaving):
        usual = [target for target in targets[host] if target not in leaving]
        targets[host] = usual or ([next(stand_ins)] if staying else [])

    neighbours = {
        host: [ranked[other] for other in neighbours_of(rank, len(ranked))]
        for rank, host in ranked.items()
    }
    sources = _compile_sources(job, [peers[host] for host in ranked.values() if host in peers])
    outside = outside_addresses(job.hosts.values())
    return {
        host.id: Copying(
            record.generation if host.id in leaving else 0,
            outside.get(host.id, host.address),
            tuple(peers[target] for target in targets.get(host.id, ()) if target in peers),
            tuple(peers[other] for other in neighbours.get(host.id, ()) if other in peers),
            hand_over=host.id in leaving,
            retain=job.snapshots.is_retaining,
            compile_sources=sources.get(host.id, ()),
        )
        for host in job.hosts.values()
    }


def _compile_sources(job: Job, planned: list[Peer]) -> dict[str, tuple[Peer, ...]]:
    """They are spread over the plan, since each stage of a pipeline compiles other things."""
    if not job.record.spec.share_compile_cache:
        return {}
    spread = planned[:: max(1, -(-len(planned) // _MOST_COMPILE_SOURCES))]
    return {
        host: tuple(peer for peer in spread if peer.host != host)
        for host, held in job.snapshots.holdings.items()
        if held.wants_compiled or not job.is_active(host)
    }


def _must_retain(job: Job) -> bool:
    """Whether some host may have stopped adding to the snapshots, while the others train on."""
    if job.record.halt or job.record.phase is Phase.WAITING:
        return job.snapshots.is_retaining  # Workers may yet take one more, as they stop.
    return any(
        job.is_active(host) and held.is_taking and (held.flaw or host in job.contact.silent)
        for host, held in job.snapshots.holdings.items()
        if held.generation == job.record.generation
    )


def _leaving(job: Job) -> set[str]:
    """The hosts that will go once they have halted, from a job that goes on."""
    if job.record.is_stopping:
        return set()
    statuses, drained = job.host_progress.statuses, set(job.record.drained)
    return {
        name
        for name, host in job.hosts.items()
        if job.is_active(name)
        and (host.agent_id in drained or (name in statuses and statuses[name].leaving))
    }
