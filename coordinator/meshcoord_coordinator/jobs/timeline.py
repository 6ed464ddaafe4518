"""When each generation of a run began, came up and ended, and why."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from meshcoord_common.reports.advice import is_overdue
from meshcoord_common.reports.losses import UNKNOWN_ENDING, totals
from meshcoord_coordinator.core.failures.verdicts import truncate
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Change, EventKind
from meshcoord_coordinator.jobs.metrics_hooks import MetricsHooks
from meshcoord_coordinator.jobs.step_history import Point, StepHistory
from meshcoord_coordinator.views.status import reported_mesh
from meshcoord_protocol.agent import LogChunk
from meshcoord_protocol.failure import FailureKind, Verdict
from meshcoord_protocol.job import Phase, Progress
from meshcoord_protocol.operator import Chapter, JobStatus, Steps
from meshcoord_protocol.snapshots import Restored
from meshcoord_protocol.text import duration, folded, one_line

MAX_CHAPTERS = 100
_MOST_LOGS = 4
PLANNED = "planned"


class Timeline:
    def __init__(self, job: Job, stored: Iterable[Chapter], hooks: MetricsHooks) -> None:
        self.chapters = deque(stored)
        self._job = job
        self._hooks = hooks
        self._phase, self._counted_until = job.record.phase, time.monotonic()
        # Since when the job has been stuck, and on what.
        self._stuck: tuple[float, str] | None = None
        self._host_progress = job.host_progress
        self._verdict = job.record.verdict
        self._changed: dict[int, Chapter | None] = {}
        self.steps = StepHistory()
        self._progress: Progress | None = None
        latest = self.chapters[-1] if self.chapters else None
        self._last_ran_at = (latest.ended or latest.began) if latest else time.time()

    @property
    def seconds_run(self) -> float:
        """For how long the latest generation's workers have run, or did."""
        if not self.chapters or (started := self.chapters[-1].started) is None:
            return 0.0
        return max(0.0, (self.chapters[-1].ended or time.time()) - started)

    @property
    def seconds_since_begun(self) -> float:
        """Since the latest generation began to wait for its start."""
        return max(0.0, time.time() - self.chapters[-1].began) if self.chapters else 0.0

    @property
    def seconds_since_end(self) -> float:
        ended = self.chapters[-1].ended if self.chapters else None
        return time.time() - (ended or 0)

    @property
    def seconds_not_running(self) -> float:
        is_fine = self._phase is Phase.RUNNING or self._phase.is_final
        return 0.0 if is_fine else max(0.0, time.time() - self._last_ran_at)

    def add_to(self, status: JobStatus) -> JobStatus:
        """Fill in the run's times, and what only its history still knows."""
        if not self.chapters:
            return status
        first, last, is_over = self.chapters[0], self.chapters[-1], status.phase.is_final
        began = first.began if first.generation == 0 else None
        if first.earlier and not first.earlier.is_partial:
            began = first.earlier.since
        status = replace(
            status, began=began, ended=(last.job_ended or last.ended) if is_over else None
        )
        ran = next((each for each in reversed(self.chapters) if each.planned), last)
        if ran.initialized and not reported_mesh(self._job):
            status = replace(status, mesh=ran.mesh or status.mesh, mesh_is_unknown=not ran.mesh)
        if is_over and not status.progress and (steps := ran.steps):
            progress = Progress(ran.generation, steps.last, 0.0, is_inferred=steps.are_inferred)
            status = replace(status, progress=progress, step_age=status.time - steps.last_at)
        return status

    def follow(self, change: Change) -> dict[int, Chapter | None]:
        """Catch up with the job. It returns what to store, where None is to be deleted."""
        record, host_progress, now = self._job.record, self._job.host_progress, time.time()
        if record.phase is not self._phase:
            if self._phase is Phase.RUNNING:
                self._last_ran_at = now
            self.count_time()
            if record.outcome:
                self._hooks.ended(record.phase)
        if not self.chapters:
            self._begin(now)
        is_over = record.generation > self.chapters[-1].generation
        if is_over and change.has_caught_up:
            self._end_unseen()
        elif change.record and (is_over or record.halt or record.outcome):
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
        if (progress := host_progress.progress) and progress is not self._progress:
            self._on_progress(progress, now - progress.age)
        if change.record and record.restored:
            self._count_lost_steps(record.restored)
        check = self._job.hang_check
        self._stuck = (check.stuck_since, check.stuck.message) if check.stuck else None
        self._host_progress = host_progress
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
            earlier = totals(list(self.chapters), now, of_first=1)
            self._changed[self.chapters.popleft().generation] = None
            self._amend(self.chapters[0].generation, earlier=earlier)

    def _on_progress(self, progress: Progress, at: float) -> None:
        self._progress, chapter = progress, self.chapters[-1]
        if progress.generation != chapter.generation:
            return
        if chapter.steps and chapter.steps.are_inferred == progress.is_inferred:
            # This is stored with the chapter's next change, and not once a second.
            steps = replace(
                chapter.steps, last=progress.step, last_at=at, are_irregular=progress.is_irregular
            )
            self.chapters[-1] = replace(chapter, steps=steps)
        else:
            self.steps.forget(chapter.generation)
            first = progress.step if progress.first_step is None else progress.first_step
            self._update(
                steps=Steps(first, progress.step, at, progress.is_inferred, progress.is_irregular)
            )
            self._reach("stepped", at)
        self.steps.add(Point(chapter.generation, at, progress.step))

    def _reach(self, stage: str, now: float) -> None:
        if getattr(chapter := self.chapters[-1], stage) is not None:
            return
        self._update(**{stage: now})
        if stage == "initialized":
            self._update(mesh=reported_mesh(self._job))
        if stage in ("started", "initialized"):
            failed_at = self.chapters[-2].ended if len(self.chapters) > 1 else None
            since = failed_at or chapter.began
            self._hooks.came_up(stage, max(0.0, now - since), is_restart=bool(failed_at))

    def _end(self, change: Change, now: float) -> None:
        record, chapter = self._job.record, self.chapters[-1]
        verdict, ending, message = record.verdict, PLANNED, chapter.message
        is_last = record.outcome is not None and record.generation == chapter.generation
        ended: float | None = now
        if verdict and verdict.cause.generation == chapter.generation:
            ending, message = verdict.cause.kind.value, str(verdict)
            if others := {each.host for each in verdict.departures} - {verdict.cause.host}:
                message += f"; {folded(others)} went too"
            ended = max(chapter.started or chapter.began, now - (verdict.timings.detecting or 0))
        elif record.outcome and is_last:
            ending, message = record.phase.value, record.outcome.message
        elif record.is_stopping:
            # Its workers have yet to reach a step and save, which is no time lost.
            ending, message, ended = Phase.STOPPED.value, record.stop_reason, None
        elif not message:
            restarts = (event for event in change.events if event.kind is EventKind.RESTART)
            message = next((event.message for event in restarts), "")
        # It may have been stuck for some time before anything ended it.
        if not chapter.ending and ending != Phase.SUCCEEDED and (stall := self._stall()):
            seconds, on_what = stall
            ended = min(ended or now, max(chapter.started or chapter.began, now - seconds))
            if ending == PLANNED:
                ending, message = FailureKind.HANG.value, f"{on_what}, until {message}"
        elif ending == PLANNED and chapter.ending:
            ending = chapter.ending
        # Rank 0's host may have been lost with its latest steps untold. Its peers know them.
        highest, steps = self._host_progress.highest_step, chapter.steps
        if steps and not steps.are_inferred and highest is not None and highest > steps.last:
            self._update(steps=replace(steps, last=highest))
        self._update(
            ended=chapter.ended or ended,
            ending=ending,
            message=one_line(message),
            job_ended=now if is_last else None,
        )
        self._changed[chapter.generation] = self.chapters[-1]  # With its latest steps.

    def _end_unseen(self) -> None:
        chapter = self.chapters[-1]
        last_seen = chapter.steps.last_at if chapter.steps else chapter.started or chapter.began
        message = chapter.message or "the store was restored from a backup that ends here"
        self._update(ended=chapter.ended or last_seen, ending=UNKNOWN_ENDING, message=message)

    def _stall(self) -> tuple[float, str] | None:
        """For how long the job has been stuck, and on what."""
        now, host_progress = time.monotonic(), self._host_progress
        if self._stuck:
            return now - self._stuck[0], self._stuck[1]
        age = now - host_progress.progress_at
        return (
            (age, f"no step for {duration(age)}")
            if is_overdue(host_progress.progress, age)
            else None
        )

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
