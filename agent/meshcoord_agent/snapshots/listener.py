"""The port at which other agents leave copies here, and fetch parts."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
import ssl
import time
from collections import deque
from typing import NoReturn

from meshcoord_agent.core.snapshots.parts import attempt_of
from meshcoord_agent.network.ports import listen_for_workers
from meshcoord_agent.snapshots.connection import BROKEN, SILENCE_SECONDS, Connection
from meshcoord_agent.snapshots.equal_blocks import EqualBlocks
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.snapshots import (
    Endpoint,
    GetBlocks,
    Manifest,
    PeerReply,
    PeerRequest,
    SnapshotId,
)

# Each has a thread. More wait in the kernel's queue.
_MOST_CONNECTIONS = 64
_RETRY_SECONDS = 0.1
_LEADS_KEPT = 32


class Listener:
    def __init__(self, store: PartStore, address: str, port: int, uses_tls: bool) -> None:
        # By how many snapshots we and the senders of the latest copies were apart.
        self.leads: deque[int] = deque(maxlen=_LEADS_KEPT)
        self._store = store
        self._equal_blocks = EqualBlocks(store)
        self._tls: ssl.SSLContext | None = None
        certificate = b""
        if uses_tls:
            from meshcoord_agent.snapshots.certificate import new_certificate

            self._tls, certificate = new_certificate()
        self._socket = listen_for_workers(address, port)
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
                while body := (request := await peer.receive(PeerRequest)).body:
                    self._note_lead(request.newest)
                    if isinstance(body, Manifest):
                        await self._take_copy(peer, body, request.is_retained)
                    else:
                        await self._give(peer, body)
        finally:
            self._room.release()

    def _note_lead(self, theirs: SnapshotId | None) -> None:
        ours = self._store.ledger.newest
        if theirs and ours and attempt_of(ours) == attempt_of(theirs):
            self.leads.append(abs(ours.number - theirs.number))

    async def _take_copy(self, peer: Connection, manifest: Manifest, is_retained: bool) -> None:
        held = self._store.ledger.parts.get(manifest.part)
        answer_by = time.monotonic() + SILENCE_SECONDS / 2
        if held and (held.is_whole or held.readers):
            await peer.send(PeerReply("" if held.is_whole else "it is restoring that step"))
        elif part := await self._store.add_copy(manifest):
            part.is_retained = is_retained
            found = await self._equal_blocks.fill(part, answer_by)
            await peer.send(PeerReply(wants_bytes=True, found=found))
            await peer.receive_bytes(part.extents(without=found))
            part.is_whole = not part.is_dropped
            self._store.state.changed()
            await peer.send(PeerReply())
        else:
            await peer.send(PeerReply("it lacks the memory"))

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
            await peer.send_bytes(extents)
