"""One host's use of the folder over a run: opening it, obeying rounds, and leaving it in order."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

from meshcoord_agent.config.snapshot_dir import SnapshotDir
from meshcoord_agent.core.snapshots.disk_schedule import DiskSchedule
from meshcoord_agent.core.snapshots.machine import SnapshotCore
from meshcoord_agent.core.stop_sequence import SAVE_SECONDS
from meshcoord_agent.snapshots.disk import alone
from meshcoord_agent.snapshots.disk.claim import TOUCH_SECONDS
from meshcoord_agent.snapshots.disk.folder import Folder
from meshcoord_agent.snapshots.disk.threads import Frozen, Progress, in_thread, in_words
from meshcoord_agent.snapshots.disk.writing import Writing
from meshcoord_agent.snapshots.parts import Part, PartDropped
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.agent import Halt, Order, Urgency, Welcome
from meshcoord_protocol.errors import Error, Unavailable, UsageError
from meshcoord_protocol.job import Outcome, Phase
from meshcoord_protocol.snapshots import EARLIER_RUN, DiskOrder, DiskReport, SnapshotId
from meshcoord_protocol.text import duration

_REVIEW_SECONDS = 0.1
# For a stream to come back, before a host that is leaving does without the coordinator.
_OUTAGE_SECONDS = 2.0
# For what is only tidying.
_TIDY_SECONDS = 5.0
# So many hosts keep the claim alive, so that it outlasts the loss of one.
_CLAIMING_HOSTS = 2


class HostDisk:
    def __init__(
        self,
        settings: SnapshotDir,
        welcome: Welcome,
        store: PartStore,
        core: SnapshotCore[Part],
        say: Callable[[str], None],
    ) -> None:
        self.folder = Folder(settings, welcome.run_id, settings.job)
        self.report = DiskReport()
        self._settings, self._host = settings, welcome.host_id
        self._store, self._core, self._say = store, core, say
        self._schedule = DiskSchedule(settings.every, time.monotonic())
        self._tasks, self._round = BackgroundTasks(log_crash), BackgroundTasks(log_crash)
        self._order: DiskOrder | None = None
        # Of the latest round's thread, and of one that the file system has yet to let go.
        self._progress = self._stuck = Progress()
        self._is_open = self._may_leave = self._has_stream = False
        self._outcome: Outcome | None = None
        store.ledger.spare_slots = 1

    async def open(self, say: Callable[[str], None]) -> None:
        """Tell of what the folder has. Raises an Error if this run can't use it."""
        path, patience = self.folder.path, self._settings.patience
        waiting = partial(self._say, f"waiting up to {patience:g} s for {path} to answer")
        try:
            notes = await in_thread(self.folder.open, patience, waiting)
            await self._look()
        except (Frozen, OSError) as error:
            raise UsageError(f"can't use --snapshot-dir {path}: {in_words(error)}.") from None
        for newest in self.report.snapshots[:1]:
            if (snapshot := newest.first.snapshot).generation == EARLIER_RUN:
                age = duration(max(0, time.time() - newest.time))
                say(f"resuming from step {snapshot.step}, written {age} ago to {newest.path}")
        for note in notes:
            say(note)
        self._is_open = True
        self._tasks.start(self._keep_claim())
        self._tasks.start(self._keep_schedule())

    def on_order(self, order: Order) -> None:
        match order:
            case Welcome():
                self._has_stream = True
                self._give_up_round()
            case Halt(urgency=Urgency.GRACEFUL):
                self._schedule.hurry(order.generation)
            case Outcome():
                self._outcome = order
                self._give_up_round()
            case DiskOrder(round=0):
                self._may_leave |= order.may_leave
                self._give_up_round()
                if order.snapshots_from and self._is_claiming:
                    self._tasks.start(self._tidy(lambda: self.folder.discard(order.snapshots_from)))
            case DiskOrder():
                self._begin_round(order)
        self._store.state.changed()

    def on_stream_failed(self) -> None:
        self._has_stream = False
        self._store.state.changed()

    async def finish(self, ending: Outcome | Error, is_leaving: bool) -> None:
        """Do what is left for this host to do before it exits."""
        if not self._is_open:
            return
        if is_leaving:
            await self._serve_coordinator()
        if isinstance(ending, Outcome) and ending.phase is Phase.SUCCEEDED:
            self._give_up_round()
            if self._is_claiming:
                await self._mark_succeeded()
        elif not (self._outcome or self._may_leave):
            await self._finish_alone()
        self._tasks.cancel()
        if self._is_claiming:
            await self._tidy(self.folder.claim.release)

    def close(self) -> None:
        self._tasks.cancel()
        self._round.cancel()

    # Rounds.

    def _begin_round(self, order: DiskOrder, is_alone: bool = False) -> None:
        self._round.cancel()
        self._order = self._store.ledger.for_disk = order
        self._round.start(self._do_round(order, is_alone))

    def _give_up_round(self) -> None:
        self._round.cancel()
        if self._order:
            self._end_round(self._order, has_failed=True)
        self._schedule.forget_wish()

    def _end_round(self, order: DiskOrder, has_failed: bool, why: str = "") -> None:
        self._order = self._store.ledger.for_disk = None
        self._schedule.on_round_ended(time.monotonic(), order, has_failed)
        self.report = replace(self.report, round=order.round, has_failed=has_failed, why=why)
        self._update_wish()

    async def _do_round(self, order: DiskOrder, is_alone: bool) -> None:
        try:
            if not (parts := await self._parts_for(order)):
                self._end_round(order, has_failed=True)
                return
            began = time.monotonic()
            await self._write(order, parts, is_alone)
            if 0 in order.host_ranks:
                await self._look()
                self._check_grace(time.monotonic() - began)
                await self._prune()
        except PartDropped:
            self._end_round(order, has_failed=True, why="there was no memory to keep it so long")
        except (Error, OSError) as error:
            self._end_round(order, has_failed=True, why=in_words(error))
        else:
            self._end_round(order, has_failed=False)

    async def _parts_for(self, order: DiskOrder) -> list[Part]:
        """Wait for those that are yet to be taken. Empty if they have gone, or never come."""
        ledger = self._store.ledger

        def found() -> list[Part]:
            parts = [part for part in ledger.whole() if ledger.is_for_disk(part)]
            return parts if len(parts) == len(order.host_ranks) else []

        assert order.snapshot
        wanted, limit = order.snapshot, self._schedule.patience
        await self._store.state.until(lambda: found() or not self._core.may_come(wanted), limit)
        return found()

    async def _write(self, order: DiskOrder, parts: list[Part], is_alone: bool) -> None:
        if not self._is_open:
            raise Unavailable(f"{self.folder.path} could not be opened")
        if self._stuck.is_running:
            raise Frozen("the file system has not answered since an earlier write")
        self._progress = progress = Progress()
        writing = Writing(self.folder, f"{order.round:x}", parts, progress)
        slow = f"{self.folder.path} is slow to answer: step {parts[0].id.snapshot.step} waits"
        try:
            await in_thread(
                lambda _: writing.run(clears_up=not is_alone),
                on_slow=partial(self._store.warn_once, slow),
                progress=progress,
            )
        except Frozen:
            self._stuck = progress
            raise

    async def _look(self) -> None:
        found = await in_thread(lambda _: self.folder.resumable())
        self.report = replace(self.report, snapshots=tuple(found))
        self._store.state.changed()

    async def _prune(self) -> None:
        with contextlib.suppress(Error, OSError):
            for note in await in_thread(self.folder.prune):
                self._say(note)

    def _check_grace(self, seconds: float) -> None:
        if seconds > self._settings.grace * 0.8:
            self._store.warn_once(
                f"the grace period may be too short: a write to disk took {duration(seconds)}, and "
                f"SIGKILL may come {self._settings.grace:g} s after SIGTERM. The job would then "
                "lose all since the write before. Have the scheduler allow longer, and give that "
                "time as --shutdown-timeout."
            )

    async def _keep_schedule(self) -> NoReturn:
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            core, ledger = self._core, self._store.ledger
            if core.has_started and core.assignment.host_rank == 0 and (taken := ledger.taken()):
                on_disk = max((each.first.snapshot for each in self.report.snapshots), default=None)
                self._schedule.review(time.monotonic(), taken[-1], core.taking.interval, on_disk)
            self._update_wish()

    def _update_wish(self) -> None:
        self.report = replace(self.report, wanted=self._schedule.wanted)
        self._store.state.changed()

    # The claim.

    @property
    def _is_claiming(self) -> bool:
        return not self._core.has_started or self._core.assignment.host_rank < _CLAIMING_HOSTS

    async def _keep_claim(self) -> NoReturn:
        """A round will tell of whatever goes wrong here."""
        while True:
            await asyncio.sleep(TOUCH_SECONDS)
            if self._is_claiming:
                with contextlib.suppress(Error, OSError):
                    await in_thread(lambda _: self.folder.claim.touch(), patience=float("inf"))

    # The end.

    async def _serve_coordinator(self) -> None:
        """Other hosts' workers may take all their time to stop before it can name a snapshot."""
        state, give_up_at = self._store.state, time.monotonic() + 2 * SAVE_SECONDS
        while not (self._outcome or self._may_leave):
            if not self._has_stream:
                if not await state.until(lambda: self._has_stream, _OUTAGE_SECONDS):
                    return
            elif time.monotonic() > give_up_at and not self._order:
                return
            else:
                await state.until(lambda: self._may_leave or not self._has_stream, 1.0)

    async def _finish_alone(self) -> None:
        if not (parts := [part.id for part in self._store.ledger.whole()]):
            return
        self._give_up_round()
        host_rank = self._core.assignment.host_rank if self._core.has_started else -1
        agree = partial(alone.agree, self.folder, self._host, host_rank, parts)
        try:
            order = await in_thread(agree)
            await self._look()
        except (Error, OSError) as error:
            self._say(f"warning: the last snapshot was not written to disk: {in_words(error)}")
            return
        if not order or not order.snapshot:
            self._say(
                "warning: the last snapshot was not written to disk: the hosts that are left hold "
                "none that is whole"
            )
        elif order.host_ranks and not self._has(order.snapshot):
            self._begin_round(order, is_alone=True)
            await self._round.wait()
            step = order.snapshot.step
            if self.report.has_failed:
                self._say(f"warning: step {step} was not written to disk: {self.report.why}")
            elif 0 in order.host_ranks:
                self._say(f"step {step} is on disk, in {self.report.snapshots[0].path}")

    def _has(self, snapshot: SnapshotId) -> bool:
        return any(each.first.snapshot >= snapshot for each in self.report.snapshots)

    async def _mark_succeeded(self) -> None:
        def mark(_: Progress) -> None:
            while self._progress.is_running:  # It may be about to publish one more.
                time.sleep(0.01)
            self.folder.mark_succeeded()

        try:
            await in_thread(mark)
        except (Error, OSError) as error:
            self._say(
                f"warning: can't note in {self.folder.path} that the job has succeeded, so the "
                f"next launch would resume it: {in_words(error)}"
            )

    async def _tidy(self, work: Callable[[], None]) -> None:
        with contextlib.suppress(Error, OSError):
            await in_thread(lambda _: work(), _TIDY_SECONDS)
