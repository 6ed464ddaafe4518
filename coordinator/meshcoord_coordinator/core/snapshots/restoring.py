"""Offering the snapshots that are whole to a generation, and recording which one it restored."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from meshcoord_coordinator.core.snapshots.inventory import (
    RestoreRound,
    Whereabouts,
    parts_of,
    whereabouts,
)
from meshcoord_coordinator.core.snapshots.passing_over import why_unusable
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.agent import Notice
from meshcoord_protocol.snapshots import (
    EARLIER_RUN,
    SAME_STEPS,
    SNAPSHOTS_TO_NOTICE,
    Holder,
    Holdings,
    PartId,
    Peer,
    Restored,
    RestoreOffer,
    RestoreResult,
)
from meshcoord_protocol.text import count, folded, listed, one_line

_MOST_OFFERED = 4


def on_holdings(transition: Transition, host: str, holdings: Holdings) -> None:
    """Take the holdings of a host of the current generation."""
    job, call = transition.job, (holdings.generation, holdings.restores)
    if not holdings.restores:
        return
    current = job.snapshots.round
    if not current or (current.generation, current.restores) < call:
        active = set(filter(job.is_active, job.hosts))
        current = job.snapshots.round = RestoreRound(*call, active, set(active))
    elif (current.generation, current.restores) > call:
        return

    current.unasked.discard(host)
    if current.unasked:
        pass
    elif current.offered is None:
        current.offered, current.reason = restorable(job)
        _send_offers(transition, current, list(filter(job.is_active, job.snapshots.holdings)))
    else:
        _send_offers(transition, current, [host])

    if holdings.result and host in current.unreported:
        current.unreported.remove(host)
        if not current.unreported:
            _record(transition)


def check_all_take_part(transition: Transition, holdings: Holdings) -> None:
    """Once one host is well under way, warn of those that have yet to begin."""
    job, inventory, generation = transition.job, transition.job.snapshots, holdings.generation
    if inventory.checked_generation == generation or holdings.begun < SNAPSHOTS_TO_NOTICE:
        return
    inventory.checked_generation = generation
    active = {host: each for host, each in inventory.holdings.items() if job.is_active(host)}
    if idle := [host for host, each in active.items() if not each.is_taking]:
        warning = f"no rank has called snapshot() on {folded(idle)}. {SAME_STEPS}"
        transition.log(EventKind.WARNING, warning)
        transition.send(active, Notice(f"warning: {warning}"))


def restorable(job: Job) -> tuple[dict[PartId, Whereabouts], str]:
    """The snapshots that may be restored, by their first parts, and why they aren't newer."""
    usable: dict[PartId, Whereabouts] = {}
    passed_over = incomplete = ""
    found = whereabouts(job.snapshots.holdings)
    on_disk = {each.first.snapshot: Whereabouts(each.first.hosts) for each in job.disk.snapshots}
    for snapshot, where in sorted((on_disk | found).items(), reverse=True):
        if why := why_unusable(job, snapshot):
            passed_over = passed_over or ("" if usable else why)
        elif snapshot in on_disk or (where.is_whole and len(usable) < _MOST_OFFERED):
            if not (usable or where.is_whole):
                passed_over = passed_over or incomplete
            usable[PartId(snapshot, 0, where.hosts)] = where
        elif not where.is_whole:
            missing = where.hosts - len(where.holders)
            lacks = f"step {snapshot.step} lacks the state of {missing} of {where.hosts} hosts"
            incomplete = incomplete or lacks
    flaws = (held.flaw for held in job.snapshots.holdings.values() if held.flaw)
    newer = [flaw for flaw in flaws if not usable or flaw.snapshot > next(iter(usable)).snapshot]
    if newer and not passed_over:
        first = min(newer, key=lambda flaw: flaw.snapshot)
        passed_over = one_line(f"at step {first.snapshot.step} {first.reason}")
    none = f"no step is whole: {incomplete}" if incomplete else "no host holds one"
    return usable, passed_over or ("" if usable else none)


def _send_offers(transition: Transition, current: RestoreRound, hosts: list[str]) -> None:
    job, offered = transition.job, current.offered
    assert job.plan
    assert offered is not None
    offer = RestoreOffer(current.generation, current.restores, tuple(offered), current.reason)
    offer = replace(offer, on_disk=tuple(each.first.snapshot for each in job.disk.snapshots))
    for host in hosts:
        held = job.snapshots.holdings[host]
        if held.wants_offer:
            slot = None if held.wants_all_parts else job.plan.host_ranks[host]
            its = replace(offer, holders=_holders(job, offered, slot), has_all_parts=slot is None)
            transition.send([host], replace(its, to_copy=_to_copy(job, offered, host)))


def _to_copy(job: Job, offered: dict[PartId, Whereabouts], host: str) -> tuple[PartId, ...]:
    """The parts that only this host has, unless the one in their slot is about to fetch them."""
    assert job.plan
    slot, hosts = job.plan.host_ranks[host], len(job.plan.slots)
    return tuple(
        key
        for key in (part.id for part in parts_of(job.snapshots.holdings[host]))
        if (where := offered.get(replace(key, host_rank=0)))
        and where.holders.get(key.host_rank) == [host]
        and (key.hosts != hosts or key.host_rank == slot)
    )


def _holders(job: Job, offered: dict[PartId, Whereabouts], slot: int | None) -> tuple[Holder, ...]:
    """Who has the parts of one slot, or of all."""
    parts: dict[str, list[PartId]] = defaultdict(list)
    for first, where in offered.items():
        for host_rank in where.holders if slot is None else [slot]:
            for host in where.holders.get(host_rank, ()):
                parts[host].append(replace(first, host_rank=host_rank))
    holdings = job.snapshots.holdings
    return tuple(
        Holder(Peer(host, endpoint), tuple(held))
        for host, held in parts.items()
        if host in holdings and (endpoint := holdings[host].endpoint)
    )


def _record(transition: Transition) -> None:
    job, record = transition.job, transition.job.record
    earlier = (each.first.snapshot.generation == EARLIER_RUN for each in job.disk.snapshots)
    is_recorded = record.restored and record.restored.generation == record.generation
    if is_recorded or not (record.generation or any(earlier)):
        return
    results = {
        host: held.result
        for host, held in job.snapshots.holdings.items()
        if held.result and job.is_active(host)
    }
    if not results:
        return
    restored = _account(record.generation, results)
    transition.update(restored=restored)
    if record.verdict and record.verdict.cause.generation == record.generation - 1:
        transition.update(verdict=replace(record.verdict, restored=restored))
    kind = EventKind.WARNING if restored.step is None else EventKind.RESTORED
    transition.log(kind, restored.message)
    transition.send(results, Notice(restored.message))


def _account(generation: int, results: dict[str, RestoreResult]) -> Restored:
    first = next(iter(results.values()))
    if not first.snapshot:
        return Restored(generation, None, None, one_line(f"no snapshot restored: {first.reason}"))
    step = first.snapshot.step
    reached = [result.reached for result in results.values() if result.reached is not None]
    lost = max(0, max(reached) - step) if reached else None
    fetchers = [host for host, result in results.items() if result.sources]
    sources = {source for result in results.values() for source in result.sources}
    where = "each host's own memory"
    if fetchers:
        where = f"memory, with state sent from {listed(sorted(sources))} to {folded(fetchers)}"
    if any(result.is_from_disk for result in results.values()):
        where = "disk"
    if passed := max(result.reason for result in results.values()):
        where += f", since {passed}"
    cost = "" if lost is None else f"; {count(lost, 'step') if lost else 'no step'} lost"
    return Restored(generation, step, lost, one_line(f"restored step {step} from {where}{cost}"))
