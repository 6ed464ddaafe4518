"""The folder as the last holder of a part, for one call of restore()."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from meshcoord_agent.core.snapshots.machine import RestoreCall
from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.disk.folder import Folder
from meshcoord_agent.snapshots.disk.threads import Progress, in_thread, in_words
from meshcoord_common.snapshot_files import SavedFolder
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.snapshots import Manifest, PartId, SnapshotId

T = TypeVar("T")


class DiskReader:
    """Its methods raise Unavailable."""

    def __init__(
        self, folder: Folder, call: RestoreCall, patience: float, say: Callable[[str], None]
    ) -> None:
        self._folder, self._call = folder, call
        self._patience, self._say = patience, say
        self._saved: dict[SnapshotId, SavedFolder] = {}

    def may_have(self, snapshot: SnapshotId) -> bool:
        """A restore from memory mustn't wait for the file system."""
        return bool(self._call.offer and snapshot in self._call.offer.on_disk)

    async def manifest(self, key: PartId) -> Manifest:
        def read(_: Progress) -> Manifest:
            ranks = self._find(key).ranks(key.host_rank)
            return Manifest(key, tuple(rank.blocks for rank in ranks))

        return await self._run(read)

    async def fill(
        self, key: PartId, local_rank: int, numbers: Sequence[int], buffer: Buffer
    ) -> None:
        """With these blocks, which are verified on the way."""

        def read(progress: Progress) -> None:
            saved = self._find(key)
            starts = saved.ranks(key.host_rank)[local_rank].blocks.starts
            for number, data in saved.read(key.host_rank, local_rank, numbers):
                progress.note()
                os.pwrite(buffer.fd, data, buffer.offset + starts[number])

        await self._run(read)

    def _find(self, key: PartId) -> SavedFolder:
        if key.snapshot not in self._saved:
            self._saved |= {k.first.snapshot: each for k, each in self._folder.resumable().items()}
        if key.snapshot not in self._saved:
            raise Unavailable(f"it isn't in {self._folder.path}")
        return self._saved[key.snapshot]

    async def _run(self, work: Callable[[Progress], T]) -> T:
        def on_slow() -> None:
            self._say(f"restore() waits for {self._folder.path}, which doesn't answer")

        try:
            return await in_thread(work, self._patience, on_slow)
        except (Error, OSError) as error:
            raise Unavailable(in_words(error)) from None
