"""The Unix sockets on which one generation's workers reach the agent."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from meshcoord_protocol import codec, framing
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.worker import GetBoard, Reply, WorkerReply, WorkerRequest

Answer = Callable[[WorkerRequest], Awaitable[Reply]]
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


@contextlib.asynccontextmanager
async def worker_socket(answer: Answer, board_fd: int) -> AsyncIterator[str]:
    """Serve requests, and give the socket's name."""
    name = f"meshcoord-{secrets.token_hex(8)}"
    async with unix_server(name, partial(_serve, answer, board_fd)):
        yield name


@contextlib.asynccontextmanager
async def unix_server(name: str, handle: Handler) -> AsyncIterator[None]:
    """For our own user only. The name is abstract, so not even SIGKILL leaves a file."""
    connections: set[asyncio.Task[None]] = set()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            contextlib.closing(writer),
            contextlib.suppress(EOFError, OSError, ValueError, UsageError),
        ):
            if peer_of(writer)[1] == os.geteuid():
                await handle(reader, writer)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(task := asyncio.create_task(serve(reader, writer)))
        task.add_done_callback(connections.discard)

    server = await asyncio.start_unix_server(accept, "\0" + name, backlog=1024)
    try:
        yield
    finally:
        server.close()
        for connection in connections:
            connection.cancel()


def peer_of(writer: asyncio.StreamWriter) -> tuple[int, int]:
    """Its process and user."""
    layout = struct.Struct("iII")
    peer = writer.get_extra_info("socket")
    pid, uid, _ = layout.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return pid, uid


async def _serve(
    answer: Answer, board_fd: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    header = await reader.readexactly(framing.HEADER_BYTES)
    request = codec.from_bytes(WorkerRequest, await reader.readexactly(framing.body_length(header)))
    reply = asyncio.ensure_future(answer(request))
    # A worker that is interrupted at a barrier hangs up, and so has left it.
    hung_up = asyncio.ensure_future(reader.read(1))
    try:
        await asyncio.wait([reply, hung_up], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            hung_up.result()
        elif isinstance(request.body, GetBoard):
            with writer.get_extra_info("socket").dup() as worker:
                socket.send_fds(worker, [framing.frame(WorkerReply(reply.result()))], [board_fd])
        else:
            writer.write(framing.frame(WorkerReply(reply.result())))
    finally:
        reply.cancel()
        hung_up.cancel()
