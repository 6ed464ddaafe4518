"""The Unix sockets on which one generation's workers reach the agent."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from meshcoord_agent.core.events import GenerationEvent, WorkerAsked, WorkerHungUp
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol import codec
from meshcoord_protocol.compiled import CompileRequest
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.snapshots import SnapshotRequest
from meshcoord_protocol.worker import Reply, WorkerReply, WorkerRequest

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
# From a local rank and its request to the reply, and the descriptor that goes with that.
SnapshotServer = Callable[[int, SnapshotRequest], Awaitable[tuple[Reply, int | None]]]


class WorkerServer:
    """Takes one request on each connection, and holds the connection until the core answers."""

    def __init__(
        self,
        emit: Callable[[GenerationEvent], None],
        snapshots: SnapshotServer,
        compiled: Callable[[CompileRequest], Reply],
    ) -> None:
        self._emit = emit
        self._snapshots, self._compiled = snapshots, compiled
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Reply | None]] = {}

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Serve requests, and give the socket's name."""
        name = f"meshcoord-{secrets.token_hex(8)}"
        async with unix_server(name, self._serve):
            yield name

    def answer(self, number: int, reply: Reply | None) -> None:
        if waiting := self._replies.pop(number, None):
            waiting.set_result(reply)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        length = codec.body_length(await reader.readexactly(codec.HEADER_BYTES))
        request = codec.from_bytes(WorkerRequest, await reader.readexactly(length))
        reply: Reply | None
        if isinstance(request.body, CompileRequest):
            reply, fd = self._compiled(request.body), None
        elif isinstance(request.body, SnapshotRequest):
            reply, fd = await self._snapshots(request.local_rank, request.body)
        else:
            reply, fd = await self._ask_core(request, reader), None
        if reply is None:
            return
        frame = codec.frame(WorkerReply(reply))
        if fd is None:
            writer.write(frame)
        else:
            send_descriptor(writer, frame, fd)

    async def _ask_core(self, request: WorkerRequest, reader: asyncio.StreamReader) -> Reply | None:
        number = next(self._numbers)
        self._replies[number] = asyncio.get_running_loop().create_future()
        reply = self._replies[number]
        self._emit(WorkerAsked(number, request))
        if not reply.done():
            # A worker that is interrupted at a barrier hangs up, and so has left it.
            hung_up = asyncio.create_task(_until_closed(reader))
            try:
                either: list[asyncio.Future[Any]] = [reply, hung_up]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            finally:
                hung_up.cancel()
        if reply.done():
            return reply.result()
        del self._replies[number]
        self._emit(WorkerHungUp(number))
        return None


@contextlib.asynccontextmanager
async def unix_server(name: str, handle: Handler) -> AsyncIterator[None]:
    """Serve our own user only. The name is abstract, so not even SIGKILL leaves a file."""
    connections = BackgroundTasks(log_crash)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            contextlib.closing(writer),
            contextlib.suppress(EOFError, OSError, ValueError, UsageError),
        ):
            if peer_of(writer)[1] == os.geteuid():
                await handle(reader, writer)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.start(serve(reader, writer))

    server = await asyncio.start_unix_server(accept, "\0" + name, backlog=1024)
    try:
        yield
    finally:
        server.close()
        connections.cancel()


def send_descriptor(writer: asyncio.StreamWriter, data: bytes, fd: int) -> None:
    with writer.get_extra_info("socket").dup() as peer:
        sent = socket.send_fds(peer, [data], [fd])
    writer.write(data[sent:])


def peer_of(writer: asyncio.StreamWriter) -> tuple[int, int]:
    """The pid and the uid at the other end."""
    layout = struct.Struct("iII")
    peer = writer.get_extra_info("socket")
    pid, uid, _ = layout.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return pid, uid


async def _until_closed(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        await reader.read(1)
