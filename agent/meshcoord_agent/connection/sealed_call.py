"""A call to the coordinator, whose messages are sealed with the token if both ends have one."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from meshcoord_common.rpc.sealing import Greeting, Seal


class SealedCall:
    def __init__(
        self, channel: Any, method: str, token: str | None, timeout: float | None = None
    ) -> None:
        self.seal = Seal()
        self._greeting = Greeting(token, method)
        self._call = channel.stream_stream(method)(
            timeout=timeout, metadata=self._greeting.metadata
        )

    async def greet(self) -> None:
        """It comes before all else."""
        if self._greeting.metadata:
            self.seal = self._greeting.seal(await self._call.initial_metadata())

    async def write(self, message: Any) -> None:
        """Why a call has failed is for its reader to find out."""
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self._call.write(self.seal.close(message.SerializeToString()))

    async def done_writing(self) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self._call.done_writing()

    async def replies(self, kind: Any) -> AsyncIterator[Any]:
        async for message in self._call:
            yield self.seal.read(kind, message)
