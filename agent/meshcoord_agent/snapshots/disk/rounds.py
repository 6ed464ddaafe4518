"""Carrying out one round at a time, and keeping the report of them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from meshcoord_agent.config.snapshot_dir import SnapshotDir
from meshcoord_agent.core.snapshots.disk_schedule import DiskSchedule
from meshcoord_agent.core.snapshots.machine import SnapshotCore
from meshcoord_agent.snapshots.disk.folder import Folder
from meshcoord_agent.snapshots.disk.threads import Frozen, Progress, in_thread, in_words
from meshcoord_agent.snapshots.disk.writing import Writing
from meshcoord_agent.snapshots.parts import Part, PartDropped
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.snapshots import DiskOrder, DiskReport, SnapshotId
from meshcoord_protocol.text import duration


class Rounds:
    def __init__(
        self,
        settings: SnapshotDir,
        folder: Folder,
        store: PartStore,
        core: SnapshotCore[Part],
        say: Callable[[str], None],
    ) -> None:
        self.report = DiskReport()
        self.schedule = DiskSchedule(settings.every, time.monotonic())
        self._grace, self._folder = settings.grace, folder
        self._store, self._core, self._say = store, core, say
        self._tasks = BackgroundTasks(log_crash)
        # Of the latest round's thread, and of one that the file system has yet to let go.
        self._progress = self._stuck = Progress()
        store.ledger.spare_slots = 1

    @property
    def is_under_way(self) -> bool:
        return self._store.ledger.for_disk is not None

    @property
    def has_thread(self) -> bool:
        """One may still run for a moment when its round has been given up."""
        return self._progress.is_running

    @property
    def newest_on_disk(self) -> SnapshotId | None:
        return max((each.first.snapshot for each in self.report.snapshots), default=None)

    def begin(self, order: DiskOrder, is_alone: bool = False) -> None:
        self._tasks.cancel()
        self._store.ledger.for_disk = order
        self._tasks.start(self._run(order, is_alone))

    def give_up(self) -> None:
        self._tasks.cancel()
        if order := self._store.ledger.for_disk:
            self._end(order, has_failed=True)
        self.schedule.forget_wish()

    async def wait(self) -> None:
        await self._tasks.wait()

    async def look(self) -> None:
        """Raises an Error or OSError."""
        found = await in_thread(lambda _: self._folder.resumable())
        self.update(replace(self.report, snapshots=tuple(found)))

    def review_schedule(self) -> None:
        core = self._core
        if core.has_started and core.assignment.host_rank == 0:
            for newest in self._store.ledger.taken()[-1:]:
                now, interval = time.monotonic(), core.taking.interval
                self.schedule.review(now, newest, interval, self.newest_on_disk)
        self.update(self.report)

    def update(self, report: DiskReport) -> None:
        earlier, self.report = self.report, replace(report, wanted=self.schedule.wanted)
        if self.report != earlier:
            self._store.state.changed()

    def _end(self, order: DiskOrder, has_failed: bool, why: str = "") -> None:
        self._store.ledger.for_disk = None
        self.schedule.on_round_ended(time.monotonic(), order, has_failed)
        self.update(replace(self.report, round=order.round, has_failed=has_failed, why=why))

    async def _run(self, order: DiskOrder, is_alone: bool) -> None:
        try:
            if not (parts := await self._parts_for(order)):
                self._end(order, has_failed=True)
                return
            began = time.monotonic()
            await self._write(order, parts, is_alone)
            if 0 in order.host_ranks:
                self._check_grace(time.monotonic() - began)
                await self._prune()
                await self.look()
        except PartDropped:
            self._end(order, has_failed=True, why="there was no memory to keep it so long")
        except (Error, OSError) as error:
            self._end(order, has_failed=True, why=in_words(error))
        else:
            self._end(order, has_failed=False)

    async def _parts_for(self, order: DiskOrder) -> list[Part]:
        """Wait for those that are yet to be taken. Empty if they have gone, or never come."""
        ledger = self._store.ledger

        def found() -> list[Part]:
            parts = [part for part in ledger.whole() if ledger.is_for_disk(part.id)]
            return parts if len(parts) == len(order.host_ranks) else []

        assert order.snapshot
        wanted, limit = order.snapshot, self.schedule.patience
        await self._store.state.until(lambda: found() or not self._core.may_come(wanted), limit)
        return found()

    async def _write(self, order: DiskOrder, parts: list[Part], is_alone: bool) -> None:
        if not self._folder.is_open:
            raise Unavailable(f"{self._folder.path} could not be opened")
        if self._stuck.is_running:
            raise Frozen("the file system has not answered since an earlier write")
        self._progress = progress = Progress()
        writing = Writing(self._folder, f"{order.round:x}", parts, progress)
        slow = f"{self._folder.path} is slow to answer: step {parts[0].id.snapshot.step} waits"
        try:
            await in_thread(
                lambda _: writing.run(clears_up=not is_alone),
                on_slow=partial(self._store.warn_once, slow),
                progress=progress,
            )
        except Frozen:
            self._stuck = progress
            raise

    async def _prune(self) -> None:
        with contextlib.suppress(Error, OSError):
            for note in await in_thread(self._folder.prune):
                self._say(note)

    def _check_grace(self, seconds: float) -> None:
        if seconds > self._grace * 0.8:
            self._store.warn_once(
                f"the grace period may be too short: a write to disk took {duration(seconds)}, and "
                f"SIGKILL may come {self._grace:g} s after SIGTERM. The job would then lose all "
                "since the write before. Have the scheduler allow longer, and give that time as "
                "--shutdown-timeout."
            )
