"""The gRPC services. They translate, and leave every decision to the registry and the core."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Any

import grpc

from meshcoord_coordinator.core.inquiry import merged
from meshcoord_coordinator.core.state import (
    DrainRequested,
    Job,
    RestartRequested,
    StacksRequested,
    StopRequested,
)
from meshcoord_coordinator.core.verdicts import settled
from meshcoord_coordinator.core.view import host_views, summary
from meshcoord_coordinator.hangups import Hangups
from meshcoord_coordinator.journal import Journal
from meshcoord_coordinator.registry import Registry
from meshcoord_coordinator.run import Outbox, Run
from meshcoord_protocol.agent import (
    AgentMessage,
    CoordinatorMessage,
    Join,
    News,
)
from meshcoord_protocol.codec import decode, encode
from meshcoord_protocol.errors import Error, UsageError
from meshcoord_protocol.operator import HostView, JobStatus, RestartRequest
from meshcoord_protocol.transport import status_code
from meshcoord_protocol.v1 import (
    agent_pb2,
    agent_pb2_grpc,
    failure_pb2,
    job_pb2,
    operator_pb2,
    operator_pb2_grpc,
)

Context = Any

_DEVICES_PER_PAGE = 1024
# How long a reader waits for pending commits before it is shown what is still uncommitted.
_CATCH_UP_SECONDS = 1.0


class AgentService(agent_pb2_grpc.AgentServiceServicer):
    def __init__(
        self, registry: Registry, term: int, embedded: bool, hangups: Hangups, ping_timeout: float
    ) -> None:
        self._registry = registry
        self._term = term
        self._embedded = embedded
        self._hangups = hangups
        self._ping_timeout = ping_timeout
        self._farewells: set[asyncio.Task[None]] = set()
        self._is_closing = False

    def close(self) -> None:
        """From now on, a stream that ends says nothing about its host."""
        self._is_closing = True

    async def Attach(
        self, request_iterator: AsyncIterator[agent_pb2.AgentMessage], context: Context
    ) -> AsyncIterator[agent_pb2.CoordinatorMessage]:
        messages = (decode(AgentMessage, message).body async for message in request_iterator)
        async with _errors_as_status(context):
            join = await anext(messages, None)
            if not isinstance(join, Join):
                raise UsageError("a stream must begin with Join.")
            run, host = self._registry.join(join)
            outbox = run.attach(host, self._term, self._embedded)
            peer = context.peer()
            listening = asyncio.create_task(_listen(messages, run, host.id, outbox))
            try:
                while order := await outbox.get():
                    yield encode(CoordinatorMessage(order))
                if listening.done():
                    listening.result()
            finally:
                listening.cancel()
                # In a task of its own, since gRPC may be cancelling this one.
                farewell = asyncio.create_task(self._detach(run, host.id, outbox, peer))
                self._farewells.add(farewell)
                farewell.add_done_callback(self._farewells.discard)

    async def _detach(self, run: Run, host: str, outbox: Outbox, peer: str) -> None:
        silent = host in run.job.hosts and not run.ended.is_set()
        silent = silent and await self._hangups.was_silent(peer)
        if not self._is_closing:
            run.detach(host, outbox, self._ping_timeout if silent else None)


async def _listen(messages: AsyncIterator[object], run: Run, host: str, outbox: Outbox) -> None:
    try:
        with contextlib.suppress(grpc.aio.BaseError):
            async for news in messages:
                if isinstance(news, News):
                    run.hear(host, outbox, news)
    finally:
        outbox.put_nowait(None)


class OperatorService(operator_pb2_grpc.OperatorServiceServicer):
    def __init__(self, registry: Registry, journal: Journal) -> None:
        self._registry = registry
        self._journal = journal

    async def ListJobs(
        self, request: operator_pb2.ListJobsRequest, context: Context
    ) -> AsyncIterator[operator_pb2.JobStatus]:
        summaries = [self._summary(run.job) for run in self._registry.latest_runs()]
        await self._journal.caught_up(_CATCH_UP_SECONDS)
        for status in summaries:
            yield encode(status)

    async def GetStatus(
        self, request: operator_pb2.StatusRequest, context: Context
    ) -> AsyncIterator[operator_pb2.JobStatus]:
        job = (await self._find(request.job, context)).job
        status, pages = self._summary(job), list(_pages(host_views(job)))
        await self._journal.caught_up(_CATCH_UP_SECONDS)
        for page in pages:
            yield encode(replace(status, hosts=page))

    async def GetEvents(
        self, request: operator_pb2.EventsRequest, context: Context
    ) -> AsyncIterator[operator_pb2.Event]:
        run = await self._find(request.job, context)
        await self._journal.caught_up(_CATCH_UP_SECONDS)
        async for event in run.events(request.follow):
            yield encode(event)

    async def Stop(self, request: operator_pb2.StopRequest, context: Context) -> job_pb2.Outcome:
        run = await self._find(request.job, context)
        run.apply(StopRequested(request.now))
        await run.ended.wait()
        outcome: job_pb2.Outcome = encode(run.job.record.outcome)
        return outcome

    async def Restart(
        self, request: operator_pb2.RestartRequest, context: Context
    ) -> operator_pb2.JobStatus:
        run = await self._find(request.job, context)
        async with _errors_as_status(context):
            run.apply(RestartRequested(decode(RestartRequest, request).layout))
        await self._journal.caught_up(_CATCH_UP_SECONDS)
        status: operator_pb2.JobStatus = encode(self._summary(run.job))
        return status

    async def Drain(
        self, request: operator_pb2.DrainRequest, context: Context
    ) -> operator_pb2.JobStatus:
        run = await self._find(request.job, context)
        hosts = run.job.hosts
        async with _errors_as_status(context):
            run.apply(DrainRequested(request.host))
        drained = run.job.record.drained

        def has_gone() -> bool:
            return request.host not in hosts or hosts[request.host].agent_id not in drained

        await run.until(lambda: has_gone() or run.ended.is_set())
        await self._journal.caught_up(_CATCH_UP_SECONDS)
        status: operator_pb2.JobStatus = encode(self._summary(run.job))
        return status

    async def GetVerdict(
        self, request: operator_pb2.StatusRequest, context: Context
    ) -> operator_pb2.JobStatus:
        job = (await self._find(request.job, context)).job
        verdict = settled(job) if job.record.cause and job.record.halt else job.record.verdict
        status: operator_pb2.JobStatus = encode(replace(self._summary(job), verdict=verdict))
        await self._journal.caught_up(_CATCH_UP_SECONDS)
        return status

    async def GetStacks(
        self, request: operator_pb2.StatusRequest, context: Context
    ) -> AsyncIterator[failure_pb2.Stack]:
        run = await self._find(request.job, context)
        async with _errors_as_status(context):
            run.apply(StacksRequested())
        inquiry = run.job.inquiry
        assert inquiry
        await run.until(lambda: inquiry.deadline is None)
        for stack in merged(inquiry.stacks):
            yield encode(stack)

    async def _find(self, name: str, context: Context) -> Run:
        async with _errors_as_status(context):
            return self._registry.find(name)

    def _summary(self, job: Job) -> JobStatus:
        status = summary(job)
        return replace(status, reason=self._journal.trouble or status.reason)


def _pages(hosts: Iterator[HostView]) -> Iterator[tuple[HostView, ...]]:
    page: list[HostView] = []
    devices = 0
    for host in hosts:
        if devices + host.devices > _DEVICES_PER_PAGE:
            yield tuple(page)
            page, devices = [], 0
        page.append(host)
        devices += host.devices
    yield tuple(page)


@contextlib.asynccontextmanager
async def _errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Error as error:
        await context.abort(status_code(error), str(error))
