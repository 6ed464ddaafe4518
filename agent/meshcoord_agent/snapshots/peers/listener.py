"""The port at which other agents leave copies here, and fetch parts."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
import ssl
from collections.abc import Callable
from typing import NoReturn

from meshcoord_agent.snapshots.buffers import joined
from meshcoord_agent.snapshots.peers.compiled_files import CacheSharing
from meshcoord_agent.snapshots.peers.connection import BROKEN, Connection
from meshcoord_agent.snapshots.peers.receiving import Receiver
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.compiled import GetCompiled, ListCompiled
from meshcoord_protocol.snapshots import (
    ALIGNMENT,
    Endpoint,
    GetBlocks,
    Manifest,
    PeerReply,
    PeerRequest,
    Put,
    Spans,
    Standing,
)

# Each has a thread. More wait in the kernel's queue.
_MOST_CONNECTIONS = 512
_RETRY_SECONDS = 0.1


class Listener:
    def __init__(
        self,
        store: PartStore,
        listening: socket.socket,
        address: str,
        uses_tls: bool,
        hear: Callable[[Standing], None],
        sharing: CacheSharing | None = None,
    ) -> None:
        self._store, self._receiver, self._hear = store, Receiver(store), hear
        self._sharing = sharing
        self._tls: ssl.SSLContext | None = None
        certificate = b""
        if uses_tls:
            from meshcoord_agent.snapshots.peers.certificate import new_certificate

            self._tls, certificate = new_certificate()
        self._socket = listening
        self._socket.setblocking(False)
        port = self._socket.getsockname()[1]
        self.endpoint = Endpoint(address, port, secrets.token_bytes(32), certificate)
        self._room = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._tasks = BackgroundTasks(log_crash)
        self._tasks.start(self._accept())

    async def close(self) -> None:
        await self._tasks.cancel_and_wait()
        self._socket.close()

    async def _accept(self) -> NoReturn:
        while True:
            await self._room.acquire()
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                self._tasks.start(self._serve(accepted))
            except OSError:
                self._room.release()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, accepted: socket.socket) -> None:
        try:
            with contextlib.suppress(*BROKEN), contextlib.closing(Connection(accepted)) as peer:
                await peer.greet_caller(self.endpoint.secret, self._tls)
                while True:
                    match body := (await peer.receive(PeerRequest)).body:
                        case Standing():
                            self._hear(body)
                        case Put():
                            await peer.send(await self._receiver.begin(body))
                        case Spans(key):
                            await peer.send(await self._receiver.take_spans(peer, key))
                        case Manifest():
                            await peer.send(await self._receiver.complete(body))
                        case GetBlocks():
                            await self._give(peer, body)
                        case ListCompiled() | GetCompiled() if self._sharing:
                            await peer.send(await self._sharing.give(body, self.endpoint.secret))
                        case _:
                            return
        finally:
            self._room.release()

    async def _give(self, peer: Connection, request: GetBlocks) -> None:
        part = self._store.ledger.parts.get(request.part)
        if not part or not part.is_whole or request.local_rank >= part.ranks:
            await peer.send(PeerReply("it no longer holds that step"))
        elif not request.blocks:
            await peer.send(PeerReply(manifest=part.manifest))
        elif max(request.blocks) >= len((blocks := part.blocks[request.local_rank]).sizes):
            await peer.send(PeerReply("it has no such block"))
        else:
            extents = part.buffers[request.local_rank].extents(blocks, request.blocks)
            await peer.send(PeerReply())
            await peer.send_bytes(joined(extents, ALIGNMENT))
