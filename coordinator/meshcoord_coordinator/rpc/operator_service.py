"""The operators' gRPC service."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace
from typing import Any

from meshcoord_common.condition import Condition
from meshcoord_common.reports.losses import UNKNOWN_ENDING
from meshcoord_coordinator.core.failures.verdicts import final_verdict
from meshcoord_coordinator.core.inputs import (
    DrainRequested,
    Input,
    RestartRequested,
    StopRequested,
)
from meshcoord_coordinator.core.stalls.stack_requests import merged
from meshcoord_coordinator.jobs.leadership import Leadership
from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_coordinator.rpc.errors import Context, errors_as_status
from meshcoord_coordinator.rpc.log_reading import read_log
from meshcoord_coordinator.rpc.profiling import take_profile
from meshcoord_coordinator.rpc.throttle import Throttle
from meshcoord_protocol.agent import LocateRequest
from meshcoord_protocol.codec import decode, encode
from meshcoord_protocol.errors import NotFound, Unavailable
from meshcoord_protocol.failure import Verdict
from meshcoord_protocol.limits import check_range
from meshcoord_protocol.operator import HostView, LogRequest, RestartRequest
from meshcoord_protocol.v1 import operator_pb2 as wire
from meshcoord_protocol.v1 import operator_pb2_grpc

_DEVICES_PER_PAGE = 1024
# How long a reader waits for pending commits before it is shown what is still uncommitted.
_CATCH_UP_SECONDS = 1.0
# A little more than `status --watch` takes between two calls.
_WATCH_SECONDS = 1.5


class OperatorService(operator_pb2_grpc.OperatorServiceServicer):
    def __init__(self, leadership: Leadership, throttle: Throttle) -> None:
        self._leadership = leadership
        self._throttle = throttle
        self._calls, self._last_call_at = 0, -math.inf
        self._state = Condition()

    async def let_callers_finish(self) -> None:
        """Before an exit: give whoever waits for a job, or watches it, a moment to see its end."""
        if time.monotonic() - self._last_call_at < _WATCH_SECONDS:
            await asyncio.sleep(_WATCH_SECONDS)
        await self._state.until(lambda: not self._calls, _WATCH_SECONDS)

    async def Locate(self, request: Any, context: Context) -> Any:
        async with errors_as_status(context):
            return encode(await self._leadership.locate(decode(LocateRequest, request)))

    async def ListJobs(self, request: wire.ListJobsRequest, context: Context) -> AsyncIterator[Any]:
        async with errors_as_status(context):
            await self._throttle.turn_of(context.peer())
            with self._throttle.charging(context.peer()):
                runs = self._leadership.current().registry.latest_runs()
                summaries = [encode(self._leadership.summary(run)) for run in runs]
            await self._catch_up()
            for status in summaries:
                yield status

    async def GetStatus(self, request: wire.StatusRequest, context: Context) -> AsyncIterator[Any]:
        async with self._run(request.job, context) as run:
            with self._throttle.charging(context.peer()):
                status = self._leadership.status(run, with_ranks=not request.without_ranks)
            await self._catch_up()
            for page in _pages(status.hosts):
                with self._throttle.charging(context.peer()):
                    reply = encode(replace(status, hosts=page))
                status = replace(status, generations=())
                yield reply

    async def GetEvents(self, request: wire.EventsRequest, context: Context) -> AsyncIterator[Any]:
        async with self._run(request.job, context) as run:
            await self._catch_up()
            async for event in run.events(request.follow):
                yield encode(event)

    async def GetVerdict(self, request: wire.StatusRequest, context: Context) -> Any:
        async with self._run(request.job, context) as run:
            job, record = run.job, run.job.record
            with self._throttle.charging(context.peer()):
                verdict = final_verdict(job) if record.cause and record.halt else record.verdict
                is_latest = verdict and verdict.cause.generation == request.generation
                if request.HasField("generation") and not is_latest:
                    verdict = _earlier_verdict(run, request.generation)
                status = encode(replace(self._leadership.summary(run), verdict=verdict))
            await self._catch_up()
            return status

    async def GetStacks(self, request: wire.StatusRequest, context: Context) -> AsyncIterator[Any]:
        async with self._run(request.job, context) as run:
            for stack in merged(await run.stacks()):
                yield encode(stack)

    async def GetLog(self, request: wire.LogRequest, context: Context) -> AsyncIterator[Any]:
        async with self._run(request.job, context) as run:
            async for log in read_log(run, decode(LogRequest, request)):
                yield encode(log)

    async def GetProfile(
        self, request: wire.ProfileRequest, context: Context
    ) -> AsyncIterator[Any]:
        async with self._run(request.job, context) as run:
            async for piece in take_profile(run, request.rank, request.steps):
                yield encode(piece)

    async def Wait(self, request: wire.StatusRequest, context: Context) -> Any:
        async with self._run(request.job, context) as run:
            await run.until(run.ended.is_set)
            return encode(run.job.record.outcome)

    async def Stop(self, request: wire.StopRequest, context: Context) -> Any:
        async with self._run(request.job, context) as run:
            await self._decide(run, StopRequested(request.now))
            await run.until(run.ended.is_set)
            return encode(run.job.record.outcome)

    async def Restart(self, request: wire.RestartRequest, context: Context) -> Any:
        async with self._run(request.job, context) as run:
            asked = decode(RestartRequest, request)
            await self._decide(
                run, RestartRequested(asked.layout, asked.discard_snapshots, asked.now)
            )
            return encode(self._leadership.summary(run))

    async def Drain(self, request: wire.DrainRequest, context: Context) -> Any:
        async with self._run(request.job, context) as run:
            await self._decide(run, DrainRequested(request.host))
            hosts, name, drained = run.job.hosts, request.host, run.job.record.drained
            await run.until(
                lambda: (
                    run.ended.is_set() or name not in hosts or hosts[name].agent_id not in drained
                )
            )
            await self._commit(run)
            return encode(self._leadership.summary(run))

    @contextlib.asynccontextmanager
    async def _run(self, job: str, context: Context) -> AsyncIterator[JobRunner]:
        async with errors_as_status(context):
            await self._throttle.turn_of(context.peer())
            with self._throttle.charging(context.peer()):
                run = self._leadership.current().registry.find(job)
            self._calls, self._last_call_at = self._calls + 1, time.monotonic()
            try:
                yield run
            finally:
                self._calls, self._last_call_at = self._calls - 1, time.monotonic()
                self._state.changed()

    async def _decide(self, run: JobRunner, request: Input) -> None:
        self._leadership.check_can_decide()
        run.apply(request)
        await self._commit(run)

    async def _commit(self, run: JobRunner) -> None:
        if not await run.committed(unless=lambda: self._leadership.trouble):
            raise Unavailable(
                f"the coordinator {self._leadership.trouble}.\n"
                "It has the request, and will carry it out if it still leads when it can write."
            )

    async def _catch_up(self) -> None:
        if not self._leadership.trouble:
            await self._leadership.current().commits.caught_up(_CATCH_UP_SECONDS)


def _earlier_verdict(run: JobRunner, generation: int) -> Verdict:
    check_range("--generation", generation, 0, run.job.record.generation)
    if verdict := run.timeline.verdict_on(generation):
        return verdict
    why = "is no longer kept"
    if chapter := run.timeline.chapter(generation):
        why = f"ended with no failure: {chapter.message}" if chapter.ended else "has not failed"
        if chapter.ending == UNKNOWN_ENDING:
            why = f"may have failed: {chapter.message}"
    raise NotFound(f"generation {generation} of job {run.job.record.job} {why}.")


def _pages(hosts: Iterable[HostView]) -> Iterator[tuple[HostView, ...]]:
    page: list[HostView] = []
    devices = 0
    for host in hosts:
        if devices + host.devices > _DEVICES_PER_PAGE:
            yield tuple(page)
            page, devices = [], 0
        page.append(host)
        devices += host.devices
    yield tuple(page)
