"""The agent's stream to the coordinator, made again whenever it breaks."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import grpc

from meshcoord_agent.connection.leader_lookup import Coordinators, LeaderLookup, outdated
from meshcoord_agent.network import dial
from meshcoord_common.condition import Condition
from meshcoord_common.rpc import transport
from meshcoord_common.rpc.routes import routes_to
from meshcoord_common.rpc.transport import NotLeader, Unreachable
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import (
    AgentMessage,
    AgentUpdate,
    CoordinatorMessage,
    HostStatus,
    Join,
    Order,
    Stage,
    StoreTrouble,
    Welcome,
)
from meshcoord_protocol.codec import decode, encode
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.v1 import agent_pb2, agent_pb2_grpc

_DIAL_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
# What the coordinator assumes of a host that has said nothing.
NO_NEWS = HostStatus(0, Stage.IDLE)


class Listener(Protocol):
    def on_order(self, order: Order) -> None:
        """Each stream begins with a Welcome, after which the host should send its state again."""

    def on_trouble(self, error: Error) -> None:
        """A stream has broken, or couldn't be made. Unless this raises, the link tries again."""


class CoordinatorStream:
    def __init__(self, coordinators: Coordinators, join: Join, listener: Listener) -> None:
        self._coordinators = coordinators
        self._lookup = LeaderLookup(coordinators)
        self._join = join
        self._listener = listener
        self._dial_seconds = max(1.0, min(_DIAL_SECONDS, join.spec.join_timeout))
        self._term = 0
        self._attached = False
        self._is_first_try = True
        self._closing = False
        # While our coordinator can't use its store, the search for one that has replaced it.
        self._search: asyncio.Task[Address] | None = None
        # Messages carry state, so a newer one replaces an unsent one of its type.
        self._unsent: dict[type, AgentUpdate] = {}
        self._state = Condition()

    def send(self, news: AgentUpdate) -> None:
        if self._attached and news != NO_NEWS:
            self._unsent[type(news)] = news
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
        pause, on_trouble = _FIRST_PAUSE, self._listener.on_trouble
        while True:
            first, *others = self._lookup.candidates
            address = await self._lookup.find(self._term, on_trouble) if others else first
            began = time.monotonic()
            try:
                while True:
                    address = await self._attach(address)
            except Error as error:
                pause = _FIRST_PAUSE if self._attached else min(2 * pause, _LONGEST_PAUSE)
                self._attached = False
                self._state.changed()
                self._lookup.learn_from(error)
                if self._closing:
                    await asyncio.Future()
                if self._is_worth_telling(error, time.monotonic() - began):
                    on_trouble(await self._explained(error, address))
                self._is_first_try = False
            await asyncio.sleep(pause)

    def _is_worth_telling(self, error: Error, took: float) -> bool:
        if isinstance(error, NotLeader):
            return len(self._lookup.candidates) == 1
        # The second try will say why in plainer words.
        return not (self._is_first_try and isinstance(error, Unreachable) and took < _LONGEST_PAUSE)

    async def _explained(self, error: Error, address: Address) -> Error:
        if self._term:
            return error
        tls = self._coordinators.tls
        return await asyncio.to_thread(transport.with_tls_in_mind, error, address, tls)

    async def _ips(self, address: Address) -> tuple[str, str]:
        """Ours and the coordinator's. gRPC doesn't tell them, nor quite why it can't connect."""
        # When thousands join at once, a second connection from each would be a quarter of the cost.
        if self._is_first_try and len(routes := await asyncio.to_thread(routes_to, address)) == 1:
            return routes[0]
        try:
            return await dial(address, self._dial_seconds)
        except Unavailable as error:
            raise type(error)(f"can't reach a coordinator at {address}: {error}.") from None

    async def _attach(self, address: Address) -> Address:
        """It returns only if another coordinator has taken over from this one, with its address."""
        self._attached = False
        ours, theirs = await self._ips(address)
        host = self._join.host
        host = replace(host, address=host.address or ours, coordinator_address=theirs)
        options = (
            *transport.keepalive_options(transport.FROZEN_SECONDS),
            # Whatever its name says, this is how long gRPC waits for the server's greeting.
            ("grpc.min_reconnect_backoff_ms", int(1000 * self._dial_seconds)),
        )
        tls, token = self._coordinators.tls, self._coordinators.token()
        self._unsent.clear()
        async with transport.open_channel(grpc.aio, address, tls, options, theirs) as channel:
            stub: Any = agent_pb2_grpc.AgentServiceStub(channel)
            call = stub.Attach(metadata=transport.metadata(token))
            writing = asyncio.create_task(self._write(call, replace(self._join, host=host)))
            reading = asyncio.create_task(self._read(call, address))
            reading.add_done_callback(lambda _: self._state.changed())
            try:
                await self._state.until(
                    lambda: reading.done() or (self._search and self._search.done())
                )
                return (self._search if self._search and not reading.done() else reading).result()
            finally:
                writing.cancel()
                reading.cancel()
                self._end_search()

    async def _read(self, call: grpc.aio.StreamStreamCall[Any, Any], address: Address) -> Address:
        try:
            async for message in call:
                if order := decode(CoordinatorMessage, message).body:
                    self._hear(order, address)
        except grpc.aio.AioRpcError as error:
            raise transport.error_for(error, address) from None
        raise Unavailable(f"the coordinator at {address} closed the stream.")

    async def _write(self, call: grpc.aio.StreamStreamCall[Any, Any], join: Join) -> None:
        # Why a call failed is for its reader to find out.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            async for message in self._outgoing(join):
                await call.write(message)
            await call.done_writing()

    async def _outgoing(self, join: Join) -> AsyncIterator[agent_pb2.AgentMessage]:
        yield encode(AgentMessage(join))
        told = None
        while await self._state.until(lambda: self._unsent or self._closing) and self._unsent:
            news = self._unsent.pop(next(iter(self._unsent)))
            if isinstance(news, HostStatus):
                # The workers' reports are most of a status, and would be most of a restart's cost.
                earlier, told = told, (news.generation, news.workers)
                if told == earlier:
                    news = replace(news, workers=(), same_workers=True)
            yield encode(AgentMessage(news))

    def _hear(self, order: Order, address: Address) -> None:
        if isinstance(order, Welcome):
            if order.term < self._term:
                raise outdated(address, order.term, self._term)
            host = replace(self._join.host, id=order.host_id)
            self._join = replace(self._join, run_id=order.run_id, host=host)
            self._term, self._attached, self._is_first_try = order.term, True, False
        elif isinstance(order, StoreTrouble):
            self._end_search()
            if order.why:
                self._search = asyncio.create_task(
                    self._lookup.find(self._term + 1, lambda _: None)
                )
                self._search.add_done_callback(lambda _: self._state.changed())
        self._listener.on_order(order)

    def _end_search(self) -> None:
        if self._search:
            self._search.cancel()
        self._search = None
