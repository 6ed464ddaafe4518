"""One port for both gRPC and torch's TCPStore, as torchrun has one for its rendezvous and store.

Neither server can take over a connection that another has accepted. So each has a port of its
own, and we relay to the one whose protocol a caller's first byte belongs to.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_common.condition import Condition
from meshcoord_protocol.address import Address, is_loopback

# A TCPStore's client begins with its VALIDATE query. HTTP/2 begins with "P", and TLS with 0x16.
_TCP_STORE = 0
_CHUNK_BYTES = 2**16
# For a caller to speak, and for a generation to begin.
_PATIENCE_SECONDS = 60.0
# For which a closed connection can still be asked about.
_MEMORY_SECONDS = 5.0


class Caller(NamedTuple):
    ip: str
    # Once the connection has ended: whether it was our server that ended it.
    was_dropped: Future[bool]


class SharedPort:
    """It has a thread and a loop of its own, so that a busy agent delays no ping and no worker."""

    def __init__(self, listener: socket.socket) -> None:
        self.number: int = listener.getsockname()[1]
        # By the port from which gRPC sees each come.
        self.callers: dict[int, Caller] = {}
        self._listener = listener
        self._store: Address | None = None
        self._state = Condition()
        self._is_closing = False
        self._loop = asyncio.new_event_loop()

    @contextlib.asynccontextmanager
    async def relaying(self, grpc: Address) -> AsyncIterator[None]:
        thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve(grpc)])
        thread.start()
        try:
            yield
        finally:
            self._is_closing = True
            self._loop.call_soon_threadsafe(self._state.changed)
            thread.join()
            self._loop.close()

    def lead_to(self, store: Address | None) -> None:
        """Name the current generation's TCPStore. While there is none, its callers wait."""
        self._store = store
        self._loop.call_soon_threadsafe(self._state.changed)

    async def _serve(self, grpc: Address) -> None:
        # Connections inherit this, and asyncio sets it only on sockets of its own making.
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tasks = BackgroundTasks(log_crash)

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            tasks.start(self._relay(grpc, reader, writer))

        server = await asyncio.start_server(accept, sock=self._listener, backlog=2**16)
        with contextlib.closing(server):
            await self._state.until(lambda: self._is_closing)
        await tasks.cancel_and_wait()

    async def _relay(
        self, grpc: Address, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.TimeoutError):
            first = await asyncio.wait_for(reader.read(_CHUNK_BYTES), _PATIENCE_SECONDS)
            if not (first and (peer := writer.get_extra_info("peername"))):
                return
            is_local = is_loopback(peer[0]) or peer[0] == writer.get_extra_info("sockname")[0]
            server = await self._store_for(is_local) if first[0] == _TCP_STORE else grpc
            if not server:
                return
            answers, to_server = await asyncio.open_connection(server.host, server.port)
            caller = Caller(peer[0].removeprefix("::ffff:"), Future())
            port = to_server.get_extra_info("sockname")[1] if server == grpc else 0
            with contextlib.closing(to_server), self._listing(port, caller):
                to_server.write(first)
                caller.was_dropped.set_result(await _both_ways(reader, to_server, answers, writer))

    async def _store_for(self, is_local: bool) -> Address | None:
        await self._state.until(lambda: self._store, _PATIENCE_SECONDS)
        store = self._store
        # The store of a job on one machine is closed to the outside.
        return store if store and (is_local or not is_loopback(store.host)) else None

    @contextlib.contextmanager
    def _listing(self, port: int, caller: Caller) -> Iterator[None]:
        self.callers[port] = caller
        try:
            yield
        finally:
            self._loop.call_later(
                _MEMORY_SECONDS, lambda: self.callers.get(port) is caller and self.callers.pop(port)
            )


async def _both_ways(
    requests: asyncio.StreamReader,
    to_server: asyncio.StreamWriter,
    answers: asyncio.StreamReader,
    to_caller: asyncio.StreamWriter,
) -> bool:
    """Copy until one end closes. Returns whether that was the server."""
    asking = asyncio.create_task(_copy(requests, to_server))
    answering = asyncio.create_task(_copy(answers, to_caller))
    try:
        await asyncio.wait([asking, answering], return_when=asyncio.FIRST_COMPLETED)
        return not asking.done() and not requests.at_eof() and not requests.exception()
    finally:
        asking.cancel()
        answering.cancel()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
