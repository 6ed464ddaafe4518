"""The account of a failed generation, from what every host has said of its workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from meshcoord_coordinator.core.stalls.hang_verdicts import after_timeout
from meshcoord_coordinator.core.stalls.stack_requests import merged
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.validation import checked_workers
from meshcoord_protocol.errors import EXIT_FAILED
from meshcoord_protocol.failure import (
    Coordinate,
    Departure,
    Failure,
    FailureKind,
    Ranks,
    Stack,
    Verdict,
)
from meshcoord_protocol.job import devices_of_worker
from meshcoord_protocol.storage import Plan
from meshcoord_protocol.text import count, named_ranks, one_line

MOST_DEPARTURES, _BRIEF_DEPARTURES = 32, 8
_BRIEF_RANKS, _MOST_SIDES = 64, 3


def final_verdict(job: Job) -> Verdict:
    statuses = job.host_progress.statuses.values()
    cut_short = Ranks.of({rank for status in statuses for rank in status.exits.cut_short})
    return replace(_with_ranks(job), cut_short=cut_short)


def _with_ranks(job: Job) -> Verdict:
    verdict, plan = job.record.verdict, job.plan
    assert verdict
    assert plan
    gone = [host for host in job.record.retired if host in job.host_progress.unfinished]
    verdict = with_departures(verdict, gone, plan)
    if verdict.stacks:
        return _located(job, verdict)  # A hang's is whole from the start.

    cause = verdict.cause
    clean, victims, failed, stopped = set[int](), set[int](), set[int](), set[int]()
    for host, status in job.host_progress.statuses.items():
        ranks, exits = plan.ranks_of(host), status.exits
        clean.update(ranks if status.finished else exits.clean)
        victims.update(exits.victims)
        failed.update(exits.failed)
        if host not in job.record.retired:
            stopped.update(ranks[: len(job.host_progress.workers.get(host, ()))])
    stopped -= clean | victims | failed

    is_hang = cause.lost_peer and not _with_hardware_errors(job)
    if is_hang and (hang := after_timeout(job, stopped, victims)):
        return _located(job, with_departures(hang, gone, plan))

    suspects: set[int] = set()
    if cause.lost_peer and len(clean) == 1:
        [rank] = clean
        cause = early_exit(job, rank)
    elif cause.lost_peer and plan.world_size > 1:
        # The peer that they lost is more likely one that didn't complain.
        suspects = _ends_of_links(job) or clean or stopped or victims
    elif cause.is_mismatch:
        # The one that aborts is only the one that was sent more than it expected. And being
        # where most were clears no rank, since those may be in other groups, or past the call.
        cause = _with_sides(cause, _sides(job))
        suspects = victims | failed | stopped | clean
    apart = suspects or ({cause.rank} if cause.rank is not None else set())
    return _located(
        job,
        replace(
            verdict,
            cause=cause,
            suspects=Ranks.of(suspects),
            victims=Ranks.of(victims - apart),
            also_failed=Ranks.of(failed - apart),
            stopped=Ranks.of(stopped - apart),
        ),
    )


def _with_hardware_errors(job: Job) -> set[int]:
    """The ranks with an error that either end of a faulty link can get."""
    failures = (status.failure for status in job.host_progress.statuses.values())
    return {each.rank for each in failures if each and each.hardware and each.rank is not None}


def _ends_of_links(job: Job) -> set[int]:
    """A far end may never have complained. We then know only its host, if that."""
    assert job.plan
    ends = _with_hardware_errors(job)
    failures = (status.failure for status in job.host_progress.statuses.values())
    addresses = {each.far_end for each in failures if each and each.far_end}
    for host in job.hosts.values() if addresses else ():
        if host.address in addresses and host.id in job.plan.host_ranks:
            its_own = job.plan.ranks_of(host.id)
            ends.update(its_own if ends.isdisjoint(its_own) else ())
    return ends


def hosts_at_bad_link(job: Job, verdict: Verdict) -> list[str]:
    """The hosts at its ends, if the failure is one link's. Those of many links share a switch."""
    assert job.plan
    ends = _ends_of_links(job) if verdict.suspects else ()
    hosts = sorted({job.plan.host_of(rank) for rank in ends})
    return hosts if len(hosts) <= 2 else []


def _sides(job: Job) -> list[Stack]:
    """Where the ranks were at a mismatch, the rarest place first."""
    statuses = job.host_progress.statuses.values()
    return merged(
        place
        for status in statuses
        for place in status.exits.places
        if place.frames and place.ranks
    )


def _with_sides(cause: Failure, sides: list[Stack]) -> Failure:
    if not sides:
        return cause
    shown, others = sides[:_MOST_SIDES], sides[_MOST_SIDES:]
    told = "; ".join(_side(place, shown) for place in shown)
    if others:
        told += f"; {count(sum(len(place.ranks) for place in others), 'more rank')} elsewhere"
    ending = cause.detail.partition(":")[0]
    return replace(cause, detail=one_line(f"{ending}, as ranks differ in a collective: {told}"))


def _side(place: Stack, sides: list[Stack]) -> str:
    """Its line is followed by as many callers as tell it from the other sides."""
    lines, others = _lines(place), [_lines(side) for side in sides if side is not place]
    distinct = (n for n in range(1, len(lines)) if all(its[:n] != lines[:n] for its in others))
    words, last = [named_ranks(place.ranks)], place.frames[-1]
    if not last.line:
        words.append(
            "in the backward pass" if last.function == "backward" else f"in {last.function}"
        )
    if lines:
        words.append("at " + " from ".join(lines[: next(distinct, None)]))
    earlier = " and an asynchronous call" if place.overlaps else ""
    return f"{' '.join(words)}, after {count(place.steps, 'step')}{earlier}"


def _lines(place: Stack) -> list[str]:
    return [f"{f.file.rpartition('/')[2]}:{f.line}" for f in reversed(place.frames) if f.line]


def early_exit(job: Job, rank: int) -> Failure:
    assert job.plan
    host, detail = job.plan.host_of(rank), "code 0, while the others still needed it"
    return Failure(job.record.generation, FailureKind.EXIT, host, rank, detail, EXIT_FAILED)


def with_departures(
    verdict: Verdict, hosts: Sequence[str], plan: Plan, next_plan: Plan | None = None
) -> Verdict:
    departures = tuple(departure(host, plan, next_plan) for host in hosts[:MOST_DEPARTURES])
    return replace(verdict, departures=departures, departed=len(hosts))


def departure(host: str, plan: Plan, next_plan: Plan | None) -> Departure:
    ranks = plan.ranks_of(host)
    if not next_plan:
        return Departure(host, Ranks.of(ranks))
    # In a job of another size, the same number is another rank.
    heirs = map(next_plan.host_of, ranks) if next_plan.world_size == plan.world_size else ()
    return Departure(host, Ranks.of(ranks), tuple(dict.fromkeys(heirs)), next_plan.world_size)


def truncate(verdict: Verdict) -> Verdict:
    """The verdict, cut down so that it can be sent to every host of any job."""

    def cut(ranks: Ranks) -> Ranks:
        return replace(ranks, first=ranks.first[:_BRIEF_RANKS])

    return replace(
        verdict,
        suspects=cut(verdict.suspects),
        victims=cut(verdict.victims),
        also_failed=cut(verdict.also_failed),
        stopped=cut(verdict.stopped),
        cut_short=cut(verdict.cut_short),
        departures=verdict.departures[:_BRIEF_DEPARTURES],
        stacks=tuple(stack for stack in verdict.stacks if len(stack.ranks) <= _BRIEF_RANKS),
    )


def _located(job: Job, verdict: Verdict) -> Verdict:
    plan, cause = job.plan, verdict.cause
    assert plan
    if verdict.suspects or cause.rank not in (ranks := plan.ranks_of(cause.host)):
        return verdict
    assert cause.rank is not None
    local_rank, index = ranks.index(cause.rank), plan.host_ranks[cause.host]
    device = devices_of_worker(plan.mode, local_rank, plan.slots[index].devices)[0]
    coords = plan.mesh.coords(plan.first_devices[index] + device)
    # The worker knows best: init() may have chosen the mesh, and a TPU the positions.
    workers = checked_workers(cause.host, job.host_progress, plan)
    if worker := next((each for each in workers if each.local_rank == local_rank), None):
        verdict = replace(verdict, log=one_line(worker.log))
        if worker.report and worker.report.positions:
            coords = worker.report.mesh.coords(worker.report.positions[0])
    return replace(verdict, coords=tuple(Coordinate(*each) for each in coords.items()))
