"""The agent's stream to the coordinator, made again whenever it breaks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import NoReturn

import grpc

from meshcoord_agent.connection.leader_lookup import Coordinators, LeaderLookup
from meshcoord_agent.connection.sealed_call import SealedCall
from meshcoord_agent.core.outage import is_refusal
from meshcoord_agent.network.interfaces import outside_ips
from meshcoord_agent.network.reachability import dial
from meshcoord_common.background import BackgroundTasks
from meshcoord_common.condition import Condition
from meshcoord_common.rpc import transport
from meshcoord_common.rpc.leader_search import outdated
from meshcoord_common.rpc.routes import routes_to
from meshcoord_common.rpc.sealing import TokenSeal
from meshcoord_common.rpc.transport import NotACoordinator, NotLeader, Unreachable
from meshcoord_protocol.address import Address, is_loopback
from meshcoord_protocol.agent import (
    AgentMessage,
    AgentUpdate,
    CoordinatorMessage,
    HostStatus,
    Join,
    KnownState,
    LogChunk,
    Order,
    StoreTrouble,
    Welcome,
)
from meshcoord_protocol.codec import decode, encode
from meshcoord_protocol.errors import Error, Unavailable, UsageError
from meshcoord_protocol.job import Decided
from meshcoord_protocol.snapshots import Holdings
from meshcoord_protocol.v1 import agent_pb2
from meshcoord_protocol.version import OURS, Version, mismatch

_ATTACH = "/meshcoord.v1.AgentService/Attach"
# Thousands of hosts may be waiting for their greetings at once.
_DIAL_SECONDS, _GREETING_SECONDS = 10.0, 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class CoordinatorStream:
    def __init__(
        self,
        coordinators: Coordinators,
        join: Join,
        on_order: Callable[[Order], None],
        on_error: Callable[[Error], None],
        known: Callable[[], KnownState | None] = lambda: None,
    ) -> None:
        """`on_order` gets each order, and `on_error` each failure, after which we try again.

        Each stream begins with a Welcome, after which the host should send its state again.
        """
        self._coordinators = coordinators
        self._lookup = LeaderLookup(coordinators)
        self._join = join
        self._on_order = on_order
        self._on_error = on_error
        self._known = known
        self._began = time.monotonic()
        self._dial_seconds = max(1.0, min(_DIAL_SECONDS, join.spec.join_timeout))
        self._term = 0
        self._attached = False
        self._is_first_try = True
        self._closing = False
        # While our coordinator can't use its store, the search for one that has replaced it.
        self._search = BackgroundTasks(on_crash=self._end_stream)
        # How the current stream ends: with an error, or with the address of such a replacement.
        self._ending: asyncio.Future[Address] | None = None
        # Messages carry state, so a newer one replaces an unsent one about the same thing.
        self._unsent: dict[object, AgentUpdate] = {}
        self._state = Condition()

    def send(self, update: AgentUpdate) -> None:
        if self._attached:
            self._unsent[_subject(update)] = update
            self._state.changed()

    def forget_run(self) -> None:
        """Join as a newcomer next time."""
        self._join, self._term = replace(self._join, run_id=""), 0

    async def flush(self, timeout: float) -> None:
        """Send what is unsent, and wait for the coordinator to end the stream in answer."""
        self._closing = True
        self._state.changed()
        await self._state.until(lambda: not self._attached, timeout)

    async def run(self) -> NoReturn:
        pause = _FIRST_PAUSE
        while True:
            first, *others = self._lookup.candidates.addresses
            address = await self._lookup.find(self._term, self._report) if others else first
            began = time.monotonic()
            try:
                while True:
                    address = await self._attach(address)
            except Error as error:
                pause = _FIRST_PAUSE if self._attached else min(2 * pause, _LONGEST_PAUSE)
                if is_refusal(error):
                    pause = _LONGEST_PAUSE
                self._attached = False
                self._state.changed()
                self._lookup.candidates.learn_from(error)
                if self._closing:
                    await asyncio.Future()
                if self._is_worth_telling(error, time.monotonic() - began):
                    self._report(await self._explained(error, address))
                self._is_first_try = False
            await asyncio.sleep(pause)

    def _report(self, error: Error) -> None:
        if isinstance(error, NotACoordinator) and self._term:
            # A coordinator was there before, so this is a load balancer that has none for now.
            error = Unavailable(str(error))
        self._on_error(error)

    def _is_worth_telling(self, error: Error, took: float) -> bool:
        if isinstance(error, NotLeader):
            return len(self._lookup.candidates.addresses) == 1
        # The second try will say why in plainer words.
        return not (self._is_first_try and isinstance(error, Unreachable) and took < _LONGEST_PAUSE)

    async def _explained(self, error: Error, address: Address) -> Error:
        if self._term:
            return error
        tls = self._coordinators.tls
        return await asyncio.to_thread(transport.with_tls_in_mind, error, address, tls)

    async def _ips(self, address: Address) -> tuple[str, str]:
        """Our IP and the coordinator's. gRPC doesn't tell them, nor quite why it can't connect."""
        # When thousands join at once, a second connection from each would be a quarter of the cost.
        if self._is_first_try and len(routes := await asyncio.to_thread(routes_to, address)) == 1:
            return routes[0]
        try:
            return await dial(address, self._dial_seconds)
        except Unavailable as error:
            raise type(error)(f"can't reach a coordinator at {address}: {error}.") from None

    async def _attach(self, address: Address) -> Address:
        """Run one stream until it breaks. If another coordinator takes over, return its address."""
        self._attached = False
        ours, theirs = await self._ips(address)
        host = self._join.host
        host = replace(host, address=host.address or ours, coordinator_address=theirs)
        others = outside_ips() if is_loopback(host.address) else ()
        host = replace(host, coordinator_port=address.port, other_addresses=others)
        options = (
            *transport.keepalive_options(transport.FROZEN_SECONDS),
            # Whatever its name says, this is how long gRPC waits for the server's greeting.
            ("grpc.min_reconnect_backoff_ms", int(1000 * self._dial_seconds)),
        )
        tls, token = self._coordinators.tls, self._coordinators.token()
        self._unsent.clear()
        async with transport.open_channel(grpc.aio, address, tls, options, theirs) as channel:
            call = SealedCall(channel, _ATTACH, token)
            try:
                await asyncio.wait_for(call.greet(), _GREETING_SECONDS)
            except asyncio.TimeoutError:
                raise Unavailable(f"the coordinator at {address} did not answer in time.") from None
            # A coordinator names the peers whose pickles the workers load, so it must prove itself.
            may_trust = isinstance(call.seal, TokenSeal) or not token or bool(tls)
            ending: asyncio.Future[Address] = asyncio.get_running_loop().create_future()
            self._ending = ending
            tasks = BackgroundTasks(on_crash=self._end_stream)
            known, age = (
                self._known() if self._join.run_id else None,
                time.monotonic() - self._began,
            )
            join = replace(self._join, host=host, known=known, port=address.port, age=age)
            tasks.start(self._write(call, join) if may_trust else call.done_writing())
            tasks.start(self._read(call, address, may_trust))
            try:
                return await ending
            finally:
                tasks.cancel()
                self._search.cancel()

    def _end_stream(self, result: Address | BaseException) -> None:
        if not self._ending or self._ending.done():
            return
        if isinstance(result, BaseException):
            self._ending.set_exception(result)
        else:
            self._ending.set_result(result)

    async def _read(self, call: SealedCall, address: Address, may_trust: bool) -> None:
        stranger = UsageError(
            f"the server at {address} doesn't have our token. If it is a coordinator with "
            "--insecure, give that here too."
        )
        try:
            async for message in call.replies(agent_pb2.CoordinatorMessage):
                if not may_trust:
                    raise stranger
                if order := decode(CoordinatorMessage, message).body:
                    self._receive(order, address)
        except grpc.aio.AioRpcError as error:
            if transport.names_no_protocol(error):
                raise UsageError(mismatch(OURS, Version())) from None
            if not may_trust and error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                raise stranger from None  # It has missed our Join.
            raise transport.error_for(error, address) from None
        raise Unavailable(f"the coordinator at {address} closed the stream.")

    async def _write(self, call: SealedCall, join: Join) -> None:
        async for message in self._outgoing(join):
            await call.write(message)
        await call.done_writing()

    async def _outgoing(self, join: Join) -> AsyncIterator[agent_pb2.AgentMessage]:
        yield encode(AgentMessage(replace(join, time=time.time())))
        told = None
        while await self._state.until(lambda: self._unsent or self._closing) and self._unsent:
            # Workers' output waits for all else.
            subject = min(self._unsent, key=lambda key: isinstance(self._unsent[key], LogChunk))
            update = self._unsent.pop(subject)
            holdings = None
            if isinstance(update, Holdings) and next(iter(self._unsent), None) is HostStatus:
                holdings, update = update, self._unsent.pop(HostStatus)
            if isinstance(update, HostStatus):
                # The workers' reports are most of a status, and would be most of a restart's cost.
                earlier, told = told, (update.generation, update.workers)
                if told == earlier:
                    update = replace(update, workers=(), same_workers=True)
            yield encode(AgentMessage(update, holdings))

    def _receive(self, order: Order, address: Address) -> None:
        if isinstance(order, Welcome):
            if order.term < self._term:
                raise outdated(address, order.term, self._term)
            host = replace(self._join.host, id=order.host_id)
            self._join = replace(self._join, run_id=order.run_id, host=host)
            self._term, self._attached, self._is_first_try = order.term, True, False
        elif isinstance(order, StoreTrouble):
            self._search.cancel()
            if order.why:
                self._search.start(self._find_successor())
        self._on_order(order)

    async def _find_successor(self) -> None:
        self._end_stream(await self._lookup.find(self._term, lambda _: None, is_later=True))


def _subject(update: AgentUpdate) -> object:
    if isinstance(update, LogChunk):
        return update.number, update.generation, update.rank
    return update.name if isinstance(update, Decided) else type(update)
