"""A trace of one rank's next steps, for an operator. It travels as that rank's output does."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator

from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_protocol.agent import Profile
from meshcoord_protocol.errors import NotFound, UsageError
from meshcoord_protocol.job import Phase
from meshcoord_protocol.limits import check_range
from meshcoord_protocol.operator import Log

_POLL_SECONDS = 0.2
# A rank makes no step while it writes its trace.
_LEAST_HANG_TIMEOUT = 120


async def take_profile(run: JobRunner, rank: int, steps: int) -> AsyncIterator[Log]:
    """The pieces of a Chrome trace, compressed with gzip."""
    record, profile = run.job.record, Profile(secrets.token_hex(8), steps)
    if record.phase is not Phase.RUNNING or not run.job.plan:
        raise NotFound(f"job {record.job} is {record.phase.value}, so it makes no steps.")
    if 0 < (record.spec.hang_timeout or 0) < _LEAST_HANG_TIMEOUT:
        raise UsageError(
            f"a profile pauses the job, which a --hang-timeout under {_LEAST_HANG_TIMEOUT} s could "
            "take for a hang."
        )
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
