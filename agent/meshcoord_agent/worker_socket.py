"""The Unix socket on which one generation's workers reach the agent."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable

from meshcoord_protocol import codec, framing
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.worker import Reply, WorkerReply, WorkerRequest

Answer = Callable[[WorkerRequest], Awaitable[Reply]]


@contextlib.asynccontextmanager
async def worker_socket(answer: Answer) -> AsyncIterator[str]:
    """Serve, and give the socket's name. It is abstract, so not even SIGKILL leaves a file."""
    connections: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(task := asyncio.create_task(_serve(reader, writer, answer)))
        task.add_done_callback(connections.discard)

    name = f"meshcoord-{secrets.token_hex(8)}"
    server = await asyncio.start_unix_server(accept, "\0" + name, backlog=1024)
    try:
        yield name
    finally:
        server.close()
        for connection in connections:
            connection.cancel()


async def _serve(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, answer: Answer
) -> None:
    with contextlib.closing(writer), contextlib.suppress(EOFError, OSError, UsageError):
        if _peer_user(writer) != os.geteuid():
            return
        header = await reader.readexactly(framing.HEADER_BYTES)
        body = await reader.readexactly(framing.body_length(header))
        reply = asyncio.ensure_future(answer(codec.from_bytes(WorkerRequest, body)))
        # A worker that is interrupted at a barrier hangs up, and so has left it.
        hung_up = asyncio.ensure_future(reader.read(1))
        try:
            await asyncio.wait([reply, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if reply.done():
                writer.write(framing.frame(WorkerReply(reply.result())))
            else:
                hung_up.result()
        finally:
            reply.cancel()
            hung_up.cancel()


def _peer_user(writer: asyncio.StreamWriter) -> int:
    layout = struct.Struct("iII")
    peer = writer.get_extra_info("socket")
    _pid, uid, _gid = layout.unpack(
        peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    )
    return int(uid)
