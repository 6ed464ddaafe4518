"""The agent's stream to the coordinator, made again whenever it breaks."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import grpc

from meshcoord_agent.network import dial
from meshcoord_protocol import transport
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import (
    AgentMessage,
    CoordinatorMessage,
    Join,
    News,
    Order,
    Welcome,
)
from meshcoord_protocol.codec import decode, encode
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.limits import HOST_TIMEOUT
from meshcoord_protocol.v1 import agent_pb2, agent_pb2_grpc
from meshcoord_protocol.watched import Watched

_DIAL_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class Listener(Protocol):
    def on_order(self, order: Order) -> None:
        """Each stream begins with a Welcome, after which the host should send its state again."""

    def on_trouble(self, error: Error) -> None:
        """A stream has broken, or couldn't be made. Unless this raises, the link tries again."""


class Link:
    def __init__(
        self, address: Address, join: Join, token: Callable[[], str | None], listener: Listener
    ) -> None:
        self._address = address
        self._join = join
        self._token = token
        self._listener = listener
        self._dial_seconds = max(1.0, min(_DIAL_SECONDS, join.spec.join_timeout))
        self._term = 0
        self._attached = False
        self._closing = False
        # Messages carry state, so a newer one replaces an unsent one of its type.
        self._unsent: dict[type, News] = {}
        self._state = Watched()

    def send(self, news: News) -> None:
        if self._attached:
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
        pause = _FIRST_PAUSE
        while True:
            try:
                await self._attach()
            except Error as error:
                pause = _FIRST_PAUSE if self._attached else min(2 * pause, _LONGEST_PAUSE)
                self._attached = False
                self._state.changed()
                if self._closing:
                    await asyncio.Future()
                self._listener.on_trouble(error)
            await asyncio.sleep(pause)

    async def _attach(self) -> NoReturn:
        ours, theirs = await self._route()
        host = replace(self._join.host, address=ours, coordinator_address=theirs)
        options = (
            *transport.CHANNEL_OPTIONS,
            *transport.keepalive_options(HOST_TIMEOUT),
            # Whatever its name says, this is how long gRPC waits for the server's greeting.
            ("grpc.min_reconnect_backoff_ms", int(1000 * self._dial_seconds)),
        )
        target = str(Address(theirs, self._address.port))
        self._unsent.clear()
        async with grpc.aio.insecure_channel(target, options) as channel:
            stub: agent_pb2_grpc.AgentServiceAsyncStub = agent_pb2_grpc.AgentServiceStub(channel)  # type: ignore[assignment]
            call = stub.Attach(metadata=transport.metadata(self._token()))
            writing = asyncio.create_task(self._write(call, replace(self._join, host=host)))
            try:
                async for message in call:
                    if order := decode(CoordinatorMessage, message).body:
                        self._hear(order)
            except grpc.aio.AioRpcError as error:
                raise transport.error_for(error.code(), error.details(), self._address) from None
            finally:
                writing.cancel()
        raise Unavailable(f"the coordinator at {self._address} closed the stream.")

    async def _route(self) -> tuple[str, str]:
        """The IPs at our end and the coordinator's. gRPC doesn't tell, so we dial ourselves."""
        try:
            return await dial(self._address, self._dial_seconds)
        except Unavailable as error:
            raise type(error)(f"can't reach a coordinator at {self._address}: {error}.") from None

    async def _write(self, call: grpc.aio.StreamStreamCall[Any, Any], join: Join) -> None:
        # Why a call failed is for its reader to find out.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            async for message in self._outgoing(join):
                await call.write(message)
            await call.done_writing()

    async def _outgoing(self, join: Join) -> AsyncIterator[agent_pb2.AgentMessage]:
        yield encode(AgentMessage(join))
        while await self._state.until(lambda: self._unsent or self._closing) and self._unsent:
            yield encode(AgentMessage(self._unsent.pop(next(iter(self._unsent)))))

    def _hear(self, order: Order) -> None:
        if isinstance(order, Welcome):
            if order.term < self._term:
                raise Unavailable(
                    f"the coordinator at {self._address} is in term {order.term}, "
                    f"and we have already heard from term {self._term}."
                )
            host = replace(self._join.host, id=order.host_id)
            self._join = replace(self._join, run_id=order.run_id, host=host)
            self._term, self._attached = order.term, True
        self._listener.on_order(order)
