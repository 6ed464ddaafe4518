"""One rank's output for an operator, from its agent or the store, and through later generations."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace

from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_protocol.agent import LogChunk
from meshcoord_protocol.errors import NotFound
from meshcoord_protocol.limits import check_range
from meshcoord_protocol.operator import Log, LogRequest

_POLL_SECONDS = 0.2


async def read_log(run: JobRunner, request: LogRequest) -> AsyncIterator[Log]:
    if request.follow:
        await run.until(lambda: run.job.plan or run.ended.is_set())
    generation, rank = _whose(run, request)
    offset, end, is_new = request.offset, None, True
    while True:
        record = run.job.record
        is_over = generation < record.generation or run.ended.is_set()
        host, chunk = await _read(run, generation, rank, offset)
        if chunk:
            if chunk.data or is_new:
                yield Log(record.run_id, host, chunk)
            offset, is_new = chunk.start + len(chunk.data), False
            # A worker that prints faster than we read would keep us for ever.
            end = chunk.size if request.follow or end is None else end
            if chunk.data and offset < (end or 0):
                continue
        if not request.follow:
            if is_new:
                raise NotFound(_why_none(run, generation, rank))
            return
        if not is_over or (chunk and not chunk.is_closed):
            await run.until(lambda: False, _POLL_SECONDS)
        elif generation < record.generation:
            generation, offset, is_new = generation + 1, 0, True
            await asyncio.sleep(0)
        elif is_new and (generation, request.offset) == (_whose(run, request)[0], 0):
            raise NotFound(_why_none(run, generation, rank))
        else:
            return


def _whose(run: JobRunner, request: LogRequest) -> tuple[int, int]:
    record = run.job.record
    if not run.job.plan:
        raise NotFound(f"job {record.job} has started no worker.")
    generation = request.generation
    if generation is None:
        started = (each.generation for each in run.timeline.chapters if each.planned)
        generation = max(started, default=record.generation)
    check_range("--generation", generation, 0, record.generation)
    if request.rank is None:
        verdict = run.timeline.verdict_on(generation)
        return generation, (verdict and verdict.cause.rank) or 0
    if (plan := run.logs.plan_of(generation)) and not request.offset:
        check_range("--rank", request.rank, 0, plan.world_size - 1)
    return generation, request.rank


async def _read(
    run: JobRunner, generation: int, rank: int, offset: int
) -> tuple[str, LogChunk | None]:
    """The host that has or had the rank, and its output from that offset."""
    host, chunk = run.logs.host_of(generation, rank), await run.logs.read(generation, rank, offset)
    verdict, chapter = run.timeline.verdict_on(generation), run.timeline.chapter(generation)
    if not chunk and verdict and verdict.cause.rank == rank:
        host, chunk = verdict.cause.host, chapter.log if chapter else None
        if not chunk and not offset and verdict.cause.output:
            lines = "".join(f"{line}\n" for line in verdict.cause.output).encode()
            chunk = LogChunk(0, generation, rank, 0, lines, len(lines), True, verdict.log)
    if chunk and chunk.start < offset:
        chunk = replace(chunk, start=offset, data=chunk.data[offset - chunk.start :])
    return host, chunk


def _why_none(run: JobRunner, generation: int, rank: int) -> str:
    host = run.logs.host_of(generation, rank)
    if run.ended.is_set():
        why = "the job has ended, and only the output of a failure's cause outlives its agents"
    elif host not in run.job.hosts or host in run.job.contact.absent:
        why = f"host {host} is out of contact"
    elif generation < run.job.record.generation:
        why = "an agent keeps only its latest generations"
    else:
        why = f"its worker hasn't started yet, or the agent on {host} doesn't answer"
    advice = "meshrun's --log-dir with --tee 3 keeps all output in files."
    return f"there is no log of rank {rank} in generation {generation}: {why}.\n{advice}"
