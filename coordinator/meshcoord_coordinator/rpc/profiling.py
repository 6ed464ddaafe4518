"""A trace of one rank's next steps, for an operator. It travels as that rank's output does."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator

from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_protocol.agent import Profile
from meshcoord_protocol.errors import NotFound
from meshcoord_protocol.job import Phase
from meshcoord_protocol.limits import check_range
from meshcoord_protocol.operator import Log

_POLL_SECONDS = 0.2


async def take_profile(run: JobRunner, rank: int, steps: int) -> AsyncIterator[Log]:
    """The pieces of a Chrome trace, compressed with gzip."""
    record, profile = run.job.record, Profile(secrets.token_hex(8), steps)
    if record.phase is not Phase.RUNNING or not run.job.plan:
        raise NotFound(f"job {record.job} is {record.phase.value}, so it makes no steps.")
    check_range("--rank", rank, 0, run.job.plan.world_size - 1)
    host, offset = run.job.plan.host_of(rank), 0
    while True:
        chunk = await run.logs.ask(host, record.generation, rank, offset, profile)
        now = run.job.record
        has_ended = now.generation != record.generation or run.ended.is_set()
        if (chunk and chunk.error) or (has_ended and not (chunk and chunk.data)):
            why = chunk.error if chunk and chunk.error else "its worker has ended"
            raise NotFound(f"there is no profile of rank {rank}: {why}.")
        if chunk and chunk.data:
            yield Log(record.run_id, host, chunk)
            if (offset := offset + len(chunk.data)) >= (chunk.size or 0):
                return
        else:
            await run.until(lambda: False, _POLL_SECONDS)
