"""A connection between two agents, on which each has proved that it has the listener's secret."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import hmac
import os
import secrets
import socket
import ssl
import struct
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from meshcoord_agent.network.right_of_way import RightOfWay
from meshcoord_agent.snapshots.buffers import Extent
from meshcoord_protocol import codec
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.snapshots import Endpoint, PartId, PeerReply, PeerRequest, Spans

T = TypeVar("T")

# All that can come of a peer that is dead, frozen, or not what it claims to be.
BROKEN = (OSError, Error, asyncio.TimeoutError)
SILENCE_SECONDS = 60.0
_GREETING_SECONDS = 10.0
_PROOF_BYTES = 32
# Waking the thread for every packet would cost more than copying the bytes.
_BYTES_PER_WAKE_UP = 2**20
_MOST_BYTES_MAPPED = 16 * 2**20
# The kernel is given about this long's bytes at a time, so that sending can pause at once.
_BURST_SECONDS, _LEAST_BURST, _LARGEST_BURST = 0.004, 2**14, 2**23
# A local rank, a start and a size.
_SPAN = struct.Struct("!QQQ")

_right_of_way = RightOfWay()


class LacksMemory(Unavailable):
    pass


class Connection:
    """It has a thread of its own for the bytes, so that the event loop stays free."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(SILENCE_SECONDS)
        self._socket = connected
        # TLS takes the socket over, and only its thread may use it then.
        self._for_shutdown = connected.dup()
        self._thread = ThreadPoolExecutor(1, "snapshot connection")
        self._inode, self._burst = os.fstat(connected.fileno()).st_ino, _LEAST_BURST
        _right_of_way.bulk.add(self._inode)

    async def greet_listener(self, endpoint: Endpoint) -> None:
        def greet() -> None:
            if endpoint.certificate:
                self._start_pinned_tls(endpoint.certificate)
            self._prove(endpoint.secret, b"caller", b"listener")

        await asyncio.wait_for(self._run(greet), _GREETING_SECONDS)

    async def greet_caller(self, secret: bytes, tls: ssl.SSLContext | None) -> None:
        def greet() -> None:
            if tls:
                self._socket = tls.wrap_socket(self._socket, server_side=True)
            self._prove(secret, b"listener", b"caller")

        await asyncio.wait_for(self._run(greet), _GREETING_SECONDS)

    async def send(self, message: object) -> None:
        await self._run(lambda: self._send(message))

    async def receive(self, kind: type[T]) -> T:
        return await self._run(lambda: self._receive(kind))

    async def ask(self, request: PeerRequest) -> PeerReply:
        """Raises Unavailable if the reply is a refusal."""

        def ask() -> PeerReply:
            self._send(request)
            return self._reply()

        return await self._run(ask)

    async def send_bytes(self, extents: Iterable[Extent]) -> None:
        await self._run(lambda: list(map(self._send_extent, extents)))

    async def receive_bytes(self, extents: Iterable[Extent]) -> None:
        await self._run(lambda: list(map(self._receive_extent, extents)))

    async def send_spans(
        self, key: PartId, spans: Iterable[tuple[int, Extent]], gives_way: bool
    ) -> None:
        """Each has its local rank. It returns once the listener has them all."""

        def send() -> None:
            self._send(PeerRequest(Spans(key)))
            for local_rank, extent in spans:
                self._socket.sendall(_SPAN.pack(local_rank, extent.start, extent.size))
                (self._send_giving_way if gives_way else self._send_extent)(extent)
            self._socket.sendall(_SPAN.pack(0, 0, 0))
            self._reply()

        await self._run(send)

    async def receive_spans(self, place: Callable[[int, int, int], Extent]) -> int:
        """`place` is given a local rank, a start and a size. Returns how many bytes have come."""

        def receive() -> int:
            received = 0
            while (span := _SPAN.unpack(self._read(_SPAN.size)))[-1]:
                self._receive_extent(place(*span))
                received += span[-1]
            return received

        return await self._run(receive)

    def interrupt(self) -> None:
        """Whatever its thread is doing then fails."""
        with contextlib.suppress(OSError):
            self._for_shutdown.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        _right_of_way.bulk.discard(self._inode)
        self.interrupt()
        self._for_shutdown.close()
        self._thread.submit(lambda: self._socket.close())
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _send(self, message: object) -> None:
        self._socket.sendall(codec.frame(message))

    def _receive(self, kind: type[T]) -> T:
        return codec.from_bytes(kind, self._read(codec.body_length(self._read(codec.HEADER_BYTES))))

    def _reply(self) -> PeerReply:
        if (reply := self._receive(PeerReply)).refusal:
            raise (LacksMemory if reply.lacks_memory else Unavailable)(reply.refusal)
        return reply

    def _send_extent(self, extent: Extent) -> None:
        if isinstance(self._socket, ssl.SSLSocket):
            for each in extent.split(_MOST_BYTES_MAPPED):
                self._socket.sendall(each.map())
        else:
            with open(extent.buffer.fd, "rb", buffering=0, closefd=False) as file:
                self._socket.sendfile(file, extent.offset, extent.size)

    def _send_giving_way(self, extent: Extent) -> None:
        buffer, start, end = extent.buffer, extent.start, extent.start + extent.size
        while size := min(self._burst, end - start):
            _right_of_way.wait()
            began = time.monotonic()
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, self._burst)
            self._send_extent(Extent(buffer, start, size))
            if (seconds := time.monotonic() - began) > 2 * _BURST_SECONDS:
                self._burst = max(_LEAST_BURST, self._burst // 2)
            elif seconds < _BURST_SECONDS / 2 and size == self._burst:
                self._burst = min(_LARGEST_BURST, self._burst * 2)
            start += size

    def _receive_extent(self, extent: Extent) -> None:
        for each in extent.split(_MOST_BYTES_MAPPED):
            self._fill(each.map())

    def _start_pinned_tls(self, certificate: bytes) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        self._socket = secured = context.wrap_socket(self._socket)
        if hashlib.sha256(secured.getpeercert(binary_form=True) or b"").digest() != certificate:
            raise ConnectionError("its certificate isn't the one that the coordinator named")

    def _prove(self, secret: bytes, our_role: bytes, their_role: bytes) -> None:
        """Each signs the other's challenge, so the secret itself is never sent."""
        self._socket.sendall(challenge := secrets.token_bytes(_PROOF_BYTES))
        self._socket.sendall(hmac.digest(secret, our_role + self._read(_PROOF_BYTES), "sha256"))
        expected = hmac.digest(secret, their_role + challenge, "sha256")
        if not hmac.compare_digest(self._read(_PROOF_BYTES), expected):
            raise ConnectionError("it doesn't have this run's secret")

    def _read(self, size: int) -> bytes:
        self._fill(memoryview(data := bytearray(size)))
        return bytes(data)

    def _fill(self, view: memoryview) -> None:
        while view:
            if not isinstance(self._socket, ssl.SSLSocket):
                wanted = min(len(view), _BYTES_PER_WAKE_UP)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wanted)
            if not (received := self._socket.recv_into(view)):
                raise ConnectionResetError("it closed the connection")
            view = view[received:]


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[Connection]:
    with socket.socket(socket.AF_INET6 if ":" in endpoint.address else socket.AF_INET) as dialled:
        dialled.setblocking(False)
        dialling = asyncio.get_running_loop().sock_connect(
            dialled, (endpoint.address, endpoint.port)
        )
        await asyncio.wait_for(dialling, _GREETING_SECONDS)
        connection = Connection(dialled.dup())
    with contextlib.closing(connection):
        await connection.greet_listener(endpoint)
        yield connection


def connections_for(size: int) -> int:
    """Clouds limit each flow to a tenth of a host's link, or a fortieth of a large host's."""
    return max(1, min(size // 2**22, max(12, size // 2**29), 40))


async def all_or_none(work: Iterable[Awaitable[T]]) -> list[T]:
    """As `asyncio.gather`, but none goes on once one has failed."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def why_broken(error: BaseException) -> str:
    return str(error) or "no answer"
