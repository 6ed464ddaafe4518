"""A connection between two agents, on which each has proved that it has the listener's secret."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import hmac
import secrets
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from meshcoord_agent.snapshots.buffers import Extent
from meshcoord_protocol import codec, framing
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.snapshots import Endpoint, PeerReply, PeerRequest

T = TypeVar("T")

# All that can come of a peer that is dead, frozen, or not what it claims to be.
BROKEN = (OSError, Error, asyncio.TimeoutError)
SILENCE_SECONDS = 60.0
_GREETING_SECONDS = 10.0
_PROOF_BYTES = 32
# Waking the thread for every packet would cost more than copying the bytes.
_BYTES_PER_WAKE_UP = 2**20


class Connection:
    """It has a thread of its own for the bytes, so that the event loop stays free."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(SILENCE_SECONDS)
        self._socket = connected
        # TLS takes the socket over, and only its thread may use it then.
        self._for_shutdown = connected.dup()
        self._thread = ThreadPoolExecutor(1, "snapshot connection")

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
        await self._run(lambda: self._socket.sendall(framing.frame(message)))

    async def receive(self, kind: type[T]) -> T:
        def receive() -> T:
            length = framing.body_length(self._read(framing.HEADER_BYTES))
            return codec.from_bytes(kind, self._read(length))

        return await self._run(receive)

    async def ask(self, request: PeerRequest) -> PeerReply:
        await self.send(request)
        return await self.reply()

    async def reply(self) -> PeerReply:
        """The listener's next one. Raises Unavailable if that is a refusal."""
        if (reply := await self.receive(PeerReply)).refusal:
            raise Unavailable(reply.refusal)
        return reply

    async def send_bytes(self, extents: Iterable[Extent]) -> None:
        def send() -> None:
            for extent in extents:
                if isinstance(self._socket, ssl.SSLSocket):
                    self._socket.sendall(extent.map())
                else:
                    with open(extent.buffer.fd, "rb", buffering=0, closefd=False) as file:
                        self._socket.sendfile(file, extent.offset, extent.size)

        await self._run(send)

    async def receive_bytes(self, extents: Iterable[Extent]) -> None:
        def receive() -> None:
            for extent in extents:
                self._fill(extent.map())

        await self._run(receive)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._for_shutdown:
            self._for_shutdown.shutdown(socket.SHUT_RDWR)
        self._thread.submit(lambda: self._socket.close())
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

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


def why_broken(error: BaseException) -> str:
    return str(error) or "no answer"
