"""One host's use of the folder over a run: opening it, keeping it, and leaving it in order."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

from meshcoord_agent.config.snapshot_dir import SnapshotDir
from meshcoord_agent.core.snapshots.machine import RestoreCall, SnapshotCore
from meshcoord_agent.core.stop_sequence import SAVE_SECONDS
from meshcoord_agent.snapshots.disk.alone import WritingAlone
from meshcoord_agent.snapshots.disk.claim import TOUCH_SECONDS
from meshcoord_agent.snapshots.disk.folder import Folder
from meshcoord_agent.snapshots.disk.reading import DiskReader
from meshcoord_agent.snapshots.disk.rounds import Rounds
from meshcoord_agent.snapshots.disk.threads import Frozen, Progress, in_thread, in_words
from meshcoord_agent.snapshots.parts import Part
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.agent import Halt, Order, Urgency, Welcome
from meshcoord_protocol.errors import Error, UsageError
from meshcoord_protocol.job import Outcome, Phase
from meshcoord_protocol.snapshots import EARLIER_RUN, DiskOrder, DiskReport, RestoreResult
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
        # It is told why a restore can't reach the folder.
        self.on_unreadable = say
        self._patience = settings.patience
        self._store, self._core, self._say = store, core, say
        self._folder = Folder(settings, welcome.run_id, settings.job)
        self._rounds = Rounds(settings, self._folder, store, core, say)
        self._alone = WritingAlone(welcome.host_id, self._folder, self._rounds, core, say)
        self._tasks, self._at_signal = BackgroundTasks(log_crash), BackgroundTasks(log_crash)
        self._has_stream = self._is_signalled = False
        # The step up to which this run has taken an earlier one's work over.
        self._covered = -math.inf
        # The coordinator has said that it needs no more of this host.
        self._is_released = False

    @property
    def report(self) -> DiskReport:
        return self._rounds.report

    async def open(self, say: Callable[[str], None]) -> None:
        """Tell of what the folder has. Raises an Error if this run can't use it."""
        path = self._folder.path
        waiting = partial(self._say, f"waiting up to {self._patience:g} s for {path} to answer")
        try:
            notes = await in_thread(self._folder.open, self._patience, waiting)
            await self._rounds.look()
        except (Frozen, OSError) as error:
            raise UsageError(f"can't use --snapshot-dir {path}: {in_words(error)}.") from None
        for newest in self.report.snapshots[:1]:
            if (snapshot := newest.first.snapshot).generation == EARLIER_RUN:
                age = duration(max(0, time.time() - newest.time))
                say(f"resuming from step {snapshot.step}, written {age} ago to {newest.path}")
        for note in notes:
            say(note)
        self._folder.is_open = True
        self._tasks.start(self._keep_claim())
        self._tasks.start(self._keep_schedule())

    def refuse(self, why: str) -> None:
        self._rounds.update(replace(self.report, refusal=why.encode(errors="replace").decode()))

    def reader(self, call: RestoreCall, timeout: float) -> DiskReader:
        """It gives up well before `timeout`, at which other ranks stop waiting for this one."""
        return DiskReader(self._folder, call, timeout / 2, self._say, self.on_unreadable)

    def on_restored(self, result: RestoreResult) -> None:
        if result.newer_than is not None:
            self._covered = max(self._covered, result.newer_than)
        if snapshot := result.snapshot:
            if snapshot.generation == EARLIER_RUN:
                self._covered = math.inf
            on_disk = (each.first.snapshot for each in self.report.snapshots)
            self._folder.passed_over |= {each for each in on_disk if each > snapshot}

    def on_order(self, order: Order) -> None:
        match order:
            case Welcome():
                self._has_stream = True
                self._rounds.give_up()
            case Halt(urgency=Urgency.GRACEFUL):
                self._rounds.schedule.hurry(order.generation)
            case Outcome():
                self._is_released = True
                self._rounds.give_up()
            case DiskOrder(round=0, snapshots_from=first_kept):
                self._is_released |= order.may_leave
                self._rounds.give_up()
                if first_kept and self._is_claiming:
                    self._tasks.start(self._tidy(partial(self._folder.discard, first_kept)))
            case DiskOrder():
                self._rounds.begin(order)
            case _:
                return
        self._store.state.changed()

    def on_stream_failed(self) -> None:
        self._has_stream = False
        self._store.state.changed()

    def on_signalled(self) -> None:
        if self._folder.is_open and not self._is_signalled:
            self._is_signalled = True
            self._at_signal.start(self._write_if_cut_off())

    async def finish(self, ending: Outcome | Error, is_leaving: bool) -> None:
        """Do what is left for this host to do before it exits."""
        if not self._folder.is_open:
            return
        if is_leaving:
            await self._serve_coordinator()
        if isinstance(ending, Outcome) and ending.phase is Phase.SUCCEEDED:
            await self._mark_succeeded()
        elif not self._is_released:
            await self._finish_alone()
        self.close()
        if self._is_claiming:
            await self._tidy(self._folder.claim.release)

    def close(self) -> None:
        self._tasks.cancel()
        self._at_signal.cancel()
        self._rounds.give_up()

    @property
    def _is_claiming(self) -> bool:
        return not self._core.has_started or self._core.assignment.host_rank < _CLAIMING_HOSTS

    async def _keep_claim(self) -> NoReturn:
        """A round will tell of whatever goes wrong here."""
        while True:
            await asyncio.sleep(TOUCH_SECONDS)
            if self._is_claiming:
                with contextlib.suppress(Error, OSError):
                    await in_thread(lambda _: self._folder.claim.touch(), patience=math.inf)

    async def _keep_schedule(self) -> NoReturn:
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            self._rounds.review_schedule()

    async def _write_if_cut_off(self) -> None:
        """With no coordinator, workers are held for longer than a grace period may last."""
        state = self._store.state
        while await state.until(lambda: self._has_stream, _OUTAGE_SECONDS):
            await state.until(lambda: not self._has_stream or self._is_released)
            if self._is_released:
                return
        await self._alone.write("first")

    async def _serve_coordinator(self) -> None:
        """Other hosts' workers may take all their time to stop before it can name a snapshot."""
        state, give_up_at = self._store.state, time.monotonic() + 2 * SAVE_SECONDS
        while not self._is_released and await state.until(
            lambda: self._has_stream, _OUTAGE_SECONDS
        ):
            if time.monotonic() > give_up_at and not self._rounds.is_under_way:
                return
            await state.until(lambda: self._is_released or not self._has_stream, 1.0)

    async def _finish_alone(self) -> None:
        """All hosts meet once. After a signal they meet again, if training has gone on since."""
        if self._is_signalled and not self._has_stream:
            await self._at_signal.wait()
            if self._alone.has_newer:
                await self._alone.write("last")
        else:
            self._is_signalled = True  # One that comes now must start no second meeting.
            await self._alone.write("first")
        self._alone.tell_of_trouble()

    async def _mark_succeeded(self) -> None:
        self._rounds.give_up()
        steps = [part.id.snapshot.step for part in self._store.ledger.taken()]
        reached = max([self._covered, *steps])

        def mark(_: Progress) -> None:
            while self._rounds.has_thread:  # It may be about to publish one more.
                time.sleep(0.01)
            self._folder.mark_succeeded(reached)

        try:
            if self._is_claiming:
                await in_thread(mark)
        except (Error, OSError) as error:
            self._say(
                f"warning: can't note in {self._folder.path} that the job has succeeded, so the "
                f"next launch would resume it: {in_words(error)}"
            )

    async def _tidy(self, work: Callable[[], None]) -> None:
        with contextlib.suppress(Error, OSError):
            await in_thread(lambda _: work(), _TIDY_SECONDS)
