"""The account of a failed generation, from what every host has said of its workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from meshcoord_coordinator.core.stalls.hang_verdicts import after_timeout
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
_BRIEF_RANKS, _MOST_SIDES, _MOST_LINES = 64, 3, 8


class _Side(NamedTuple):
    """The ranks that were at one place at a mismatch."""

    place: Stack
    steps_by_rank: dict[int, int]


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
        suspects = victims | failed | stopped | clean
        cause = _with_sides(cause, _sides(job), suspects)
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


def _sides(job: Job) -> list[_Side]:
    """Where the ranks were at a mismatch, the rarest place first.

    Ranks at one line, as in a helper, are told apart by its callers if all sides can then be shown,
    or if nothing else differs.
    """
    statuses = job.host_progress.statuses.values()
    places = [p for status in statuses for p in status.exits.places if p.frames and p.ranks]
    choices = [_grouped(places, depth) for depth in range(1, _MOST_LINES + 1)]
    choices = [each for each in choices if len(each) > 1] or choices
    return max((each for each in choices if len(each) <= _MOST_SIDES), key=len, default=choices[0])


def _grouped(places: list[Stack], depth: int) -> list[_Side]:
    """By so many of the innermost lines. The frame of torch's call has none, and is kept."""
    sides: dict[Stack, dict[int, int]] = {}
    for place in places:
        lines = [frame for frame in place.frames if frame.line]
        frames = (*lines[-depth:], *place.frames[len(lines) :])
        steps = sides.setdefault(replace(place, ranks=(), frames=frames, steps=0), {})
        steps.update(dict.fromkeys(place.ranks, place.steps))
    found = (_Side(place, steps) for place, steps in sides.items())
    return sorted(found, key=lambda side: (len(side.steps_by_rank), min(side.steps_by_rank)))


def _with_sides(cause: Failure, sides: list[_Side], ranks: set[int]) -> Failure:
    if not sides:
        return cause
    shown = sorted(sides, key=lambda side: cause.rank not in side.steps_by_rank)[:_MOST_SIDES]
    told = "; ".join(_told(*side) for side in sides if side in shown)
    if others := ranks.difference(*(side.steps_by_rank for side in shown)):
        told += f"; no place is shown for {named_ranks(sorted(others))}"
    ending = cause.detail.partition(":")[0]
    return replace(cause, detail=one_line(f"{ending}, as ranks differ in a collective: {told}"))


def _told(place: Stack, steps_by_rank: dict[int, int]) -> str:
    ranks, last = sorted(steps_by_rank), place.frames[-1]
    words = named_ranks(ranks)
    if not last.line:
        words += " in the backward pass" if last.function == "backward" else f" in {last.function}"
    if lines := [f"{f.file.rpartition('/')[2]}:{f.line}" for f in place.frames if f.line]:
        words += f" at {' from '.join(reversed(lines))}"
    least, most = min(steps_by_rank.values()), max(steps_by_rank.values())
    behind = named_ranks([rank for rank in ranks if steps_by_rank[rank] == least])
    steps = count(most, "step") if least == most else f"{least} to {most} steps (fewest: {behind})"
    return f"{words}, after {steps}{' and an asynchronous call' if place.overlaps else ''}"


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
