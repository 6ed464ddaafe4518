"""--share-compile-cache: fetching what other hosts have compiled, and giving them what we have."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

from meshcoord_agent.compiled.caches import Caches
from meshcoord_agent.snapshots.peers.connection import BROKEN, Connection, connect
from meshcoord_common.background import in_daemon_thread
from meshcoord_protocol.compiled import CompiledFile, CompiledFiles, GetCompiled, ListCompiled
from meshcoord_protocol.snapshots import Peer, PeerRequest

# Between two looks at a host's caches: at the least, and in times what a look has taken.
_PAUSE_SECONDS, _PAUSE_IN_LOOKS = 2.0, 20


class CacheSharing:
    def __init__(self, caches: Caches, warn_once: Callable[[str], None]) -> None:
        self._caches, self._warn_once = caches, warn_once
        # So that no file is fetched from several hosts at once.
        self._fetching = asyncio.Lock()
        # Files that have come, and that there was no place for.
        self._refused: set[GetCompiled] = set()

    async def give(self, request: ListCompiled | GetCompiled, secret: bytes) -> CompiledFiles:
        def answer() -> CompiledFiles:
            files = self._caches.answer_peer(request).files
            return CompiledFiles(tuple(_signed(f, secret) if f.data else f for f in files))

        return await in_daemon_thread(answer)

    async def keep_fetching(self, source: Peer, on_fetched: Callable[[Peer], None]) -> NoReturn:
        while True:
            pause = _PAUSE_SECONDS
            with contextlib.suppress(*BROKEN):
                async with connect(source.endpoint) as connection:
                    began = time.monotonic()
                    listed = await _ask(connection, ListCompiled())
                    pause += _PAUSE_IN_LOOKS * (time.monotonic() - began)
                    async with self._fetching:
                        await self._fetch(connection, listed, source.endpoint.secret)
                on_fetched(source)
            await asyncio.sleep(pause)

    async def _fetch(self, connection: Connection, listed: CompiledFiles, secret: bytes) -> None:
        caches = self._caches.by_name

        def lacking() -> list[GetCompiled]:
            wanted = (GetCompiled(each.cache, each.path) for each in listed.files)
            known = (each for each in wanted if each.cache in caches and each not in self._refused)
            return [each for each in known if not caches[each.cache].has(each.path)]

        def add(request: GetCompiled, file: CompiledFile) -> None:
            is_sound = hmac.compare_digest(file.signature, _signed(file, secret).signature)
            if not is_sound or GetCompiled(file.cache, file.path) != request:
                raise PermissionError(f"{request.path!r} has changed on its way")
            caches[file.cache].add(file)

        for request in await in_daemon_thread(lacking):
            for file in (await _ask(connection, request)).files:
                try:
                    await in_daemon_thread(partial(add, request, file))
                except OSError as error:
                    self._warn_once(f"--share-compile-cache leaves some files out: {error}")
                if not caches[request.cache].has(request.path):
                    self._refused.add(request)


async def _ask(connection: Connection, request: ListCompiled | GetCompiled) -> CompiledFiles:
    await connection.send(PeerRequest(request))
    return await connection.receive(CompiledFiles)


def _signed(file: CompiledFile, secret: bytes) -> CompiledFile:
    about = repr((file.cache, file.path, file.modified, file.is_executable)).encode()
    signature = hmac.new(secret, b"compiled" + about, "sha256")
    signature.update(file.data)
    return replace(file, signature=signature.digest())
