"""The agents' gRPC service. It translates, and leaves every decision to the registry and core."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from dataclasses import replace

import grpc
from google.protobuf.message import DecodeError

from meshcoord_common import kernel_limits
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_coordinator.core.decided_values import reconcile
from meshcoord_coordinator.core.hosts.admission import order_to_leave
from meshcoord_coordinator.core.hosts.launch_clues import lacks_hosts
from meshcoord_coordinator.core.inputs import Attached, Detached
from meshcoord_coordinator.jobs.leadership import Leadership
from meshcoord_coordinator.jobs.outbox import Outbox
from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_coordinator.jobs.strays import Strays
from meshcoord_coordinator.rpc.disconnect_probe import DisconnectProbe
from meshcoord_coordinator.rpc.errors import Context, errors_as_status
from meshcoord_coordinator.rpc.heartbeats import Heartbeats, has_proxys_headers
from meshcoord_coordinator.rpc.throttle import Throttle
from meshcoord_protocol import codec
from meshcoord_protocol.agent import (
    AgentMessage,
    CoordinatorMessage,
    Heartbeat,
    Join,
    Leader,
    LocateRequest,
    Notice,
    Order,
    StoreTrouble,
)
from meshcoord_protocol.errors import NotFound, Unavailable, UsageError
from meshcoord_protocol.text import one_line
from meshcoord_protocol.v1 import agent_pb2
from meshcoord_protocol.version import OURS, Version, mismatch

log = logging.getLogger(__name__)
# An agent that embeds the coordinator sets up no logging, and tells the news itself.
log.addHandler(logging.NullHandler())

NAME = agent_pb2.DESCRIPTOR.services_by_name["AgentService"].full_name
_JOIN_SECONDS = 60.0
_CLOCK_SECONDS = 100.0


class AgentService:
    def __init__(
        self,
        leadership: Leadership,
        throttle: Throttle,
        disconnect_probe: DisconnectProbe,
        ping_timeout: float,
        embedded: bool,
    ) -> None:
        self._leadership = leadership
        self._throttle = throttle
        self._disconnect_probe = disconnect_probe
        self._ping_timeout = ping_timeout
        self._embedded = embedded
        self._strays = Strays(embedded)
        self._tasks = BackgroundTasks(log_crash)
        self._latest: tuple[object, bytes] = None, b""

    def add_to(self, server: grpc.aio.Server) -> None:
        """Register the service. It takes raw bytes: gRPC would answer bad ones with a traceback."""
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Attach": grpc.stream_stream_rpc_method_handler(self._attach)
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(NAME, methods)])

    def on_bad_token(self, method: str, peer: str, has_one: bool) -> None:
        if method.startswith(f"/{NAME}/") and (term := self._leadership.term):
            self._strays.on_bad_token(term.registry, self._disconnect_probe.ip_of(peer), has_one)

    async def _attach(self, _: object, context: Context) -> None:
        async with errors_as_status(context):
            peer, join = context.peer(), await self._next_opening(context)
            if isinstance(join, LocateRequest):
                # A follower tells too: the agent that it sends on may come back this way.
                if self._is_proxied(context, join.ip, join.port):
                    await context.write(self._encoded(Heartbeat(self._ping_timeout)))
                await context.write(self._encoded(await self._leadership.locate(join)))
                join = await self._next_opening(context)
            if not isinstance(join, Join):
                raise UsageError("a stream must begin with Join.")
            try:
                with self._throttle.charging(peer):
                    run, host, outbox = self._join(join)
            except NotFound:
                raise  # We know nothing of its job, so its workers may as well go on.
            except UsageError as refusal:
                if last := order_to_leave(join, refusal):
                    await context.write(self._encoded(last))
                raise
            await self._serve(context, run, host, outbox, join)

    async def _next_opening(self, context: Context) -> object:
        peer, message = context.peer(), await _read_soon(context)
        await self._throttle.turn_of(peer)
        with self._throttle.charging(peer):
            self._check_version(message or b"", peer)
            return _read(message).body if message else None

    async def _serve(
        self, context: Context, run: JobRunner, host: str, outbox: Outbox, join: Join
    ) -> None:
        peer, heartbeats = context.peer(), Heartbeats(outbox, self._ping_timeout)
        is_proxied = self._is_proxied(context, join.host.address, join.port)
        listening = asyncio.create_task(self._listen(context, run, host, outbox, join, heartbeats))
        if is_proxied:
            beating = asyncio.create_task(heartbeats.until_silent())
            beating.add_done_callback(lambda _: listening.cancel())
            listening.add_done_callback(lambda _: beating.cancel())

        def detach(_: object) -> None:
            broken = Detached(host, heartbeats.silent_for, is_proxied)
            self._tasks.start(self._detach(peer, run, broken, outbox))

        # Not in the `finally` below, which a reader that has stalled would keep us from.
        listening.add_done_callback(detach)
        try:
            while order := await outbox.get():
                await context.write(self._encoded(order))
            if listening.done() and not listening.cancelled():
                listening.result()
        finally:
            listening.cancel()

    def _is_proxied(self, context: Context, ip: str, port: int) -> bool:
        has_other_ends = self._disconnect_probe.is_proxied(context.peer(), ip, port)
        return has_other_ends or has_proxys_headers(context.invocation_metadata())

    def _check_version(self, first: bytes, peer: str) -> None:
        """This comes before decoding, which another version's Join may not survive."""
        try:
            message = agent_pb2.AgentMessage.FromString(first)
        except DecodeError:
            return
        theirs = codec.decode(Version, message.join.version)
        if not message.HasField("join") or theirs.protocol == OURS.protocol:
            return
        why, term = mismatch(theirs, OURS), self._leadership.current()
        ip, job = self._disconnect_probe.ip_of(peer), one_line(message.join.job)
        self._strays.on_other_version(term.registry, ip, job, why)
        # It may have workers. No version ends those for an error that a later try may cure.
        raise Unavailable(why) if message.join.run_id else UsageError(why)

    def _encoded(self, order: Order | Leader | Heartbeat) -> bytes:
        """An order that is for every host is encoded once."""
        if self._latest[0] is not order:
            self._latest = order, codec.to_bytes(CoordinatorMessage(order))
        return self._latest[1]

    def _join(self, join: Join) -> tuple[JobRunner, str, Outbox]:
        term, trouble = self._leadership.current(), self._leadership.trouble
        if not join.run_id:
            self._leadership.check_can_decide()
        if (minutes := _minutes_ahead(join)) != join.host.clock_ahead:
            join = replace(join, host=replace(join.host, clock_ahead=minutes))
        try:
            run, host = term.registry.join(join)
        except UsageError as refusal:
            self._strays.on_refusal(term.registry, join, refusal)
            raise
        is_new_job = not (run.job.hosts or run.job.plan)
        joined = Attached(host, join.hints)
        outbox = run.attach(joined, term.number, self._embedded, is_back=bool(join.run_id))
        run.announcer.on_attach(host.id, outbox, join)
        if is_new_job:
            hosts = join.spec.nnodes + join.spec.spares
            for warning in kernel_limits.too_low("the coordinator", hosts, hosts, hosts):
                log.warning("job %s: %s", join.job, warning)
                outbox.put(Notice(f"warning: {warning}"))
        if is_new_job and lacks_hosts(run.job):
            self._strays.on_new_job(term.registry, run)
        for order in reconcile(run.job, join):
            outbox.put(order)
        if trouble:
            outbox.put(StoreTrouble(trouble))
        return run, host.id, outbox

    async def _listen(
        self,
        context: Context,
        run: JobRunner,
        host: str,
        outbox: Outbox,
        join: Join,
        heartbeats: Heartbeats,
    ) -> None:
        peer = context.peer()
        try:
            with contextlib.suppress(grpc.aio.BaseError):
                while isinstance(message := await context.read(), bytes):
                    if outbox.is_closed:
                        return
                    heartbeats.on_heard()
                    began = time.monotonic()
                    try:
                        run.receive(host, outbox, _read(message))
                    finally:
                        must_wait = self._throttle.charge(peer, began)
                    if must_wait:
                        await self._throttle.turn_of(peer)
            if join.announces and run.job.record.outcome:
                # Its leaving may be what has ended the job, and no other agent is left to tell.
                await run.committed(unless=lambda: self._leadership.trouble)
        finally:
            outbox.close()

    async def _detach(self, peer: str, run: JobRunner, broken: Detached, outbox: Outbox) -> None:
        matters = broken.host in run.job.hosts and not run.ended.is_set()
        if matters and not broken.silent_for and await self._disconnect_probe.was_silent(peer):
            broken = replace(broken, silent_for=self._ping_timeout)
        run.detach(broken, outbox)


def _minutes_ahead(join: Join) -> int:
    """0 for a clock that is nearly right, since a Join may have waited its turn for a while."""
    seconds = 0 if join.time is None else join.time - time.time()
    return round(seconds / 60) if abs(seconds) >= _CLOCK_SECONDS else 0


async def _read_soon(context: Context) -> bytes | None:
    """A message before the Welcome. A stream that stays silent is ended."""
    task = asyncio.current_task()
    assert task
    timer = asyncio.get_running_loop().call_later(_JOIN_SECONDS, task.cancel)
    try:
        return message if isinstance(message := await context.read(), bytes) else None
    finally:
        timer.cancel()


def _read(message: bytes) -> AgentMessage:
    return codec.from_untrusted_bytes(AgentMessage, message)
