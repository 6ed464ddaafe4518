"""When each generation of a run began, came up and ended, and why."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from meshcoord_common.reports.advice import is_overdue
from meshcoord_coordinator.core.failures.verdicts import truncate
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Change, EventKind
from meshcoord_coordinator.jobs.metrics_hooks import MetricsHooks
from meshcoord_protocol.agent import LogChunk
from meshcoord_protocol.failure import Verdict
from meshcoord_protocol.job import Phase
from meshcoord_protocol.operator import Chapter
from meshcoord_protocol.snapshots import Restored
from meshcoord_protocol.text import one_line

MAX_CHAPTERS = 100
_MOST_LOGS = 4
PLANNED = "planned"


class Timeline:
    def __init__(self, job: Job, stored: Iterable[Chapter], hooks: MetricsHooks) -> None:
        self.chapters = deque(stored)
        self._job = job
        self._hooks = hooks
        self._phase, self._counted_until = job.record.phase, time.monotonic()
        self._was_stuck = False
        self._verdict = job.record.verdict
        self._changed: dict[int, Chapter | None] = {}

    @property
    def seconds_run(self) -> float:
        """For how long the latest generation's workers have run, or did."""
        if not self.chapters or (started := self.chapters[-1].started) is None:
            return 0.0
        return max(0.0, (self.chapters[-1].ended or time.time()) - started)

    @property
    def seconds_since_end(self) -> float:
        ended = self.chapters[-1].ended if self.chapters else None
        return time.time() - (ended or 0)

    def follow(self, change: Change) -> dict[int, Chapter | None]:
        """Catch up with the job. It returns what to store, where None is to be deleted."""
        record, host_progress, now = self._job.record, self._job.host_progress, time.time()
        if record.phase is not self._phase:
            self.count_time()
            if record.outcome:
                self._hooks.ended(record.phase)
        if not self.chapters:
            self._begin(now)
        is_over = record.generation > self.chapters[-1].generation
        if change.record and (is_over or record.halt or record.outcome):
            self._end(change, now)
        if is_over:
            self._hooks.restarted(self.chapters[-1].ending)
            self._begin(now)
            if record.outcome:
                self._end(change, now)

        if not (record.halt or record.outcome or record.phase is Phase.WAITING):
            self._reach("planned", now)
            if record.phase is Phase.RUNNING:
                self._reach("started", now)
                if not host_progress.uninitialized:
                    self._reach("initialized", now)
        if (progress := host_progress.progress) and progress.generation == self.chapters[
            -1
        ].generation:
            self._reach("stepped", now - progress.age)
        if change.record and record.restored:
            self._count_lost_steps(record.restored)
        self._was_stuck = self._job.hang_check.stuck is not None
        earlier, self._verdict = self._verdict, record.verdict
        if earlier and earlier.cause.generation != (record.verdict or earlier).cause.generation:
            self._amend(earlier.cause.generation, verdict=truncate(earlier))
        changed, self._changed = self._changed, {}
        return changed

    def keep_log(self, log: LogChunk) -> dict[int, Chapter | None]:
        """Add the end of a cause's output to its generation. It returns what to store."""
        self._amend(log.generation, log=log)
        for old in [each for each in self.chapters if each.log][:-_MOST_LOGS]:
            self._amend(old.generation, log=None)
        changed, self._changed = self._changed, {}
        return changed

    def chapter(self, generation: int) -> Chapter | None:
        return next((each for each in self.chapters if each.generation == generation), None)

    def verdict_on(self, generation: int) -> Verdict | None:
        if (latest := self._job.record.verdict) and latest.cause.generation == generation:
            return latest
        return chapter.verdict if (chapter := self.chapter(generation)) else None

    def count_time(self) -> None:
        """Tell the observer of the time that has passed in the job's phase."""
        now = time.monotonic()
        self._hooks.time_passed(self._phase, now - self._counted_until)
        self._phase, self._counted_until = self._job.record.phase, now

    def _begin(self, now: float) -> None:
        self.chapters.append(chapter := Chapter(self._job.record.generation, now))
        self._changed[chapter.generation] = chapter
        if len(self.chapters) > MAX_CHAPTERS:
            self._changed[self.chapters.popleft().generation] = None

    def _reach(self, stage: str, now: float) -> None:
        if getattr(chapter := self.chapters[-1], stage) is not None:
            return
        self._update(**{stage: now})
        if stage in ("started", "initialized"):
            failed_at = self.chapters[-2].ended if len(self.chapters) > 1 else None
            since = failed_at or chapter.began
            self._hooks.came_up(stage, max(0.0, now - since), is_restart=bool(failed_at))

    def _end(self, change: Change, now: float) -> None:
        record, chapter = self._job.record, self.chapters[-1]
        verdict, ending, message = record.verdict, PLANNED, chapter.message
        if verdict and verdict.cause.generation == chapter.generation:
            ending, message = verdict.cause.kind.value, str(verdict)
            now = max(chapter.started or chapter.began, now - (verdict.timings.detecting or 0))
        elif record.outcome and record.generation == chapter.generation:
            ending, message = record.phase.value, record.outcome.message
        elif record.stopping:
            ending, message = Phase.STOPPED.value, record.stopping
        elif not message:
            restarts = (event for event in change.events if event.kind is EventKind.RESTART)
            message = next((event.message for event in restarts), "")
        progress = self._job.host_progress.progress
        age = time.monotonic() - self._job.host_progress.progress_at
        # Someone may have restarted a job that was stuck.
        if ending == PLANNED and progress and (self._was_stuck or is_overdue(progress, age)):
            now -= age
        self._update(ended=chapter.ended or now, ending=ending, message=one_line(message))

    def _count_lost_steps(self, restored: Restored) -> None:
        if len(self.chapters) > 1 and self.chapters[-1].generation == restored.generation:
            ended = replace(self.chapters[-2], steps_lost=restored.steps_lost)
            if ended != self.chapters[-2]:
                self.chapters[-2] = self._changed[ended.generation] = ended

    def _amend(self, generation: int, **fields: Any) -> None:
        if chapter := self.chapter(generation):
            amended = self._changed[generation] = replace(chapter, **fields)
            self.chapters[self.chapters.index(chapter)] = amended

    def _update(self, **fields: Any) -> None:
        if (chapter := replace(self.chapters[-1], **fields)) != self.chapters[-1]:
            self.chapters[-1] = self._changed[chapter.generation] = chapter
