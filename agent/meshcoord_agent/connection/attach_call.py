"""One call of Attach, on a connection of its own. Its messages are sealed with the token."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

import grpc

from meshcoord_common.rpc import transport
from meshcoord_common.rpc.sealing import Greeting, Seal, TokenSeal
from meshcoord_common.rpc.tls import Tls
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import AgentMessage, CoordinatorMessage
from meshcoord_protocol.codec import decode, to_bytes
from meshcoord_protocol.errors import HostRefused, Unavailable, UsageError
from meshcoord_protocol.v1 import agent_pb2
from meshcoord_protocol.version import OURS, Version, mismatch

_METHOD = "/meshcoord.v1.AgentService/Attach"
# Which of these a write raises depends on how far gRPC has got in seeing that.
_CALL_HAS_ENDED = (grpc.aio.AioRpcError, grpc.aio.InternalError, asyncio.InvalidStateError)


class AttachCall:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.our_ip = self.their_ip = ""
        self._channel: Any = None
        self._seal = Seal()
        self._is_trusted = True

    @property
    def is_connected(self) -> bool:
        """Whether some server has answered in HTTP/2. It may be a proxy."""
        return bool(self._channel) and self._channel.get_state() is grpc.ChannelConnectivity.READY

    async def open(
        self, ips: tuple[str, str], token: str | None, tls: Tls, connect_seconds: float
    ) -> None:
        """It comes before all else. `ips` are ours and the coordinator's."""
        self.our_ip, self.their_ip = ips
        options = (
            *transport.keepalive_options(transport.FROZEN_SECONDS),
            # Whatever its name says, this is how long gRPC waits for the server's greeting.
            ("grpc.min_reconnect_backoff_ms", int(1000 * connect_seconds)),
        )
        self._channel = transport.open_channel(grpc.aio, self.address, tls, options, self.their_ip)
        greeting = Greeting(token, _METHOD)
        self._call = self._channel.stream_stream(_METHOD)(metadata=greeting.metadata)
        if token:
            self._seal = greeting.seal(await self._call.initial_metadata())
        # A coordinator names the peers whose pickles the workers load, so it must prove itself.
        if token and not (tls or isinstance(self._seal, TokenSeal)):
            self._is_trusted = False
            await self.done_writing()
            await self.read()  # It raises why the call has failed, or that this is a stranger.

    async def write(self, message: AgentMessage) -> None:
        """Why a call has failed is for its reader to find out."""
        with contextlib.suppress(*_CALL_HAS_ENDED):
            await self._call.write(self._seal.close(to_bytes(message)))

    async def done_writing(self) -> None:
        with contextlib.suppress(*_CALL_HAS_ENDED):
            await self._call.done_writing()

    async def read(self) -> CoordinatorMessage:
        """Raises an Error once the call has ended."""
        try:
            message = await self._call.read()
        except grpc.aio.AioRpcError as failed:
            if transport.names_no_protocol(failed):
                raise UsageError(mismatch(OURS, Version())) from None
            if failed.code() is not grpc.StatusCode.INVALID_ARGUMENT:
                raise transport.error_for(failed, self.address) from None
            # A stranger has missed our Join.
            raise (
                HostRefused(str(failed.details())) if self._is_trusted else self._stranger()
            ) from None
        if not isinstance(message, bytes):
            raise Unavailable(f"the coordinator at {self.address} closed the stream.")
        if not self._is_trusted:
            raise self._stranger()
        return decode(CoordinatorMessage, self._seal.read(agent_pb2.CoordinatorMessage, message))

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()

    def _stranger(self) -> UsageError:
        return UsageError(
            f"the server at {self.address} doesn't have our token. If it is a coordinator with "
            "--insecure, give that here too."
        )
