"""The folder as the last holder of a part, for one call of restore()."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from meshcoord_agent.core.snapshots.machine import RestoreCall
from meshcoord_agent.snapshots.buffers import Buffer
from meshcoord_agent.snapshots.disk.folder import Folder
from meshcoord_agent.snapshots.disk.threads import Progress, in_thread, in_words
from meshcoord_common.snapshot_files import Damaged, SavedFolder
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.snapshots import Manifest, PartId, SnapshotId

T = TypeVar("T")


class DiskReader:
    """Its methods raise Unavailable."""

    def __init__(
        self,
        folder: Folder,
        call: RestoreCall,
        patience: float,
        say: Callable[[str], None],
        on_unreadable: Callable[[str], None],
    ) -> None:
        """Only damage lets a restore do without a snapshot. Other trouble is `on_unreadable`'s."""
        self._folder, self._call, self._on_unreadable = folder, call, on_unreadable
        self._patience, self._say = patience, say
        self._saved: dict[SnapshotId, SavedFolder] = {}

    def may_have(self, snapshot: SnapshotId) -> bool:
        """A restore from memory mustn't wait for the file system."""
        return bool(self._call.offer and snapshot in self._call.offer.on_disk)

    async def manifest(self, key: PartId) -> Manifest:
        def read(_: Progress) -> Manifest:
            ranks = self._find(key).ranks(key.host_rank)
            return Manifest(key, tuple(rank.blocks for rank in ranks))

        return await self._run(key, read)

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

        await self._run(key, read)

    def _find(self, key: PartId) -> SavedFolder:
        if key.snapshot not in self._saved:
            self._saved |= {k.first.snapshot: each for k, each in self._folder.resumable().items()}
        if key.snapshot not in self._saved:
            raise Unavailable("it isn't there. Check that all hosts share that folder")
        return self._saved[key.snapshot]

    async def _run(self, key: PartId, work: Callable[[Progress], T]) -> T:
        def on_slow() -> None:
            self._say(f"restore() waits for {self._folder.path}, which doesn't answer")

        try:
            return await in_thread(work, self._patience, on_slow)
        except Damaged as error:
            raise Unavailable(str(error)) from None
        except (Error, OSError) as error:
            step, path = key.snapshot.step, self._folder.path
            self._on_unreadable(f"can't read step {step} from {path}: {in_words(error)}")
            raise Unavailable(in_words(error)) from None
