"""Checks that a stream speaks only for its own host, and that its text is safe to show."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from meshcoord_coordinator.core.host_progress import HostProgress
from meshcoord_protocol.agent import BarrierStatus, HostStatus, Stacks
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import Failure
from meshcoord_protocol.job import Progress, Worker
from meshcoord_protocol.limits import MAX_OUTPUT_LINES, check_name, check_range
from meshcoord_protocol.mesh import INFERRED
from meshcoord_protocol.stalls import SequenceState, Workloads
from meshcoord_protocol.storage import Plan
from meshcoord_protocol.text import indented_line, named_ranks, one_line


def validate(update: object, host: str, plan: Plan) -> None:
    match update:
        case HostStatus(failure=failure, exits=exits):
            for rank in (update.signalled, failure.rank if failure else None):
                if rank is not None:
                    _check_ranks(host, plan, [rank])
            for ranks in (
                exits.clean + exits.victims + exits.failed,
                exits.cut_short,
                [rank for place in exits.places for rank in place.ranks],
                update.quiet,
                update.non_finite and update.non_finite.ranks,
            ):
                if ranks:
                    _check_ranks(host, plan, ranks)
            if update.failure_age:
                check_range("the age of a failure", update.failure_age, 0, 10**12)
            check_range("the number of features that are off", len(update.features_off), 0, 64)
            if update.rendezvous:
                check_name("the rendezvous address", update.rendezvous.address)
        case Progress(steps_per_second=rate, age=age):
            check_range("a rate of steps", rate, 0, 10**12)
            check_range("the age of a step", age, 0, 10**12)
        case Stacks(sequences=sequences, idle=idle):
            for seconds in idle:
                check_range("a rank's idle time", seconds, 0, 10**12)
            for state in sequences:
                _check_ranks(host, plan, state.ranks)
                _check_members(state, plan.world_size)
        case Workloads(workloads=workloads):
            _check_ranks(host, plan, (rank for each in workloads for rank in each.ranks))
            for each in workloads:
                for seconds in (
                    each.step,
                    each.own,
                    each.own_quartile,
                    each.loading,
                    each.backward,
                    each.mean_step,
                    each.mean_own,
                    each.mean_loading,
                ):
                    check_range("a step's seconds", seconds, 0, 10**12)
        case BarrierStatus(arrivals=arrivals, exited=exited):
            _check_ranks(host, plan, (rank for arrival in arrivals for rank in arrival.ranks))
            _check_ranks(host, plan, exited)


def checked_workers(host: str, progress: HostProgress, plan: Plan) -> tuple[Worker, ...]:
    """They are only ever shown, so they aren't decoded or checked before that. None if invalid."""
    with contextlib.suppress(UsageError):
        _check_workers(host, workers := tuple(progress.workers.get(host, ())), plan)
        return workers
    return ()


def sanitize_failure(failure: Failure, host: str, generation: int) -> Failure:
    return replace(
        failure,
        host=host,
        generation=generation,
        preempted=False,
        peers_confirm=False,
        detail=one_line(failure.detail),
        exit_code=failure.exit_code % 256 or 1,
        output=tuple(map(indented_line, failure.output[-MAX_OUTPUT_LINES:])),
    )


def _check_workers(host: str, workers: Sequence[Worker], plan: Plan) -> None:
    ours = plan.ranks_of(host)
    _check_ranks(host, plan, (ours.start + worker.local_rank for worker in workers))
    for report in filter(None, (worker.report for worker in workers)):
        if report.mesh.size != plan.mesh.size or INFERRED in report.mesh.shape:
            raise UsageError(f"host {host} reports mesh {report.mesh}, not {plan.mesh}.")


def _check_members(state: SequenceState, world_size: int) -> None:
    check_range("a group's size", sum(part.count for part in state.members), 1, world_size)
    for part in state.members:
        check_range("a group's last rank", max(part.ranks[-1:], default=0), 0, world_size - 1)


def _check_ranks(host: str, plan: Plan, named: Iterable[int]) -> None:
    unnamed = set(ours := plan.ranks_of(host))
    for rank in named:
        if rank not in unnamed:
            how = "twice" if rank in ours else f"though it has {named_ranks(ours)}"
            raise UsageError(f"host {host} speaks for rank {rank} {how}.")
        unnamed.remove(rank)
