"""Samples of the workers' step counters: whether one has stalled, and how fast rank 0 goes."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from meshcoord_agent.core.progress.quiet_ranks import QuietRanks
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_agent.core.workers import WorkerRecord
from meshcoord_protocol.agent import Overdue
from meshcoord_protocol.job import Assignment, JobSpec, Progress
from meshcoord_protocol.limits import BRIEF_OUTAGE_SECONDS

_SAMPLE_SECONDS = 1.0
_SAMPLES_PER_TIMEOUT = 8
_RATE_SAMPLES = 10
# A gap of this many times the usual one is a pause, such as an evaluation.
_PAUSE_RATIO = 4
# Time lost runs to rank 0's first step, so that is timed to a tenth, or to this.
_FIRST_SAMPLE_SECONDS = 0.05
_NO_STEP_NOTICE_SECONDS = 120.0


class Work(NamedTuple):
    """How many steps the first worker has made, and the time from its first to its latest."""

    steps: int = 0
    seconds: float = 0.0


class StepMonitor:
    """A watch on the step counters. It counts samples, so a suspended host's time stands still."""

    def __init__(self, assignment: Assignment, spec: JobSpec) -> None:
        hang_timeout = spec.hang_timeout
        self.deadline = NEVER
        self.overdue: Overdue | None = None
        self.quiet = QuietRanks(assignment, hang_timeout)
        # In seconds, between two steps of any one worker.
        self.longest_gap = 0.0
        self.last_step_at = -NEVER
        self._assignment = assignment
        self._hang_timeout = hang_timeout
        self._first_step_timeout = spec.first_step_timeout or NEVER
        self._notice_at = _NO_STEP_NOTICE_SECONDS if hang_timeout else NEVER
        self._interval = min(_SAMPLE_SECONDS, (hang_timeout or NEVER) / _SAMPLES_PER_TIMEOUT)
        self._clock = 0.0
        # From the last sample to the next.
        self._pause = 0.0
        self._calls = [0] * len(assignment.ranks)
        self._quiet_for = [0.0] * len(assignment.ranks)
        # The clock and the count, at the first worker's latest steps.
        self._history: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLES)
        self._is_inferred = True
        self._sent: Progress | None = None
        self._first_step_at = NEVER

    @property
    def work(self) -> Work:
        if not self._history:
            return Work()
        latest, steps = self._history[-1]
        return Work(steps, latest - self._first_step_at)

    def start(self, now: float) -> None:
        self._plan_sample(now)

    def expect_no_first_step(self, reaction: Reaction) -> None:
        """A healthy script would time out, now that its steps can't be seen."""
        if self._first_step_timeout != NEVER:
            self._first_step_timeout = NEVER
            reaction.say("warning: --first-step-timeout is off, since steps can't be counted")

    def on_new_stream(self, outage: float) -> None:
        """Give the workers as long again as the outage took, since it may have held them up."""
        self._sent = None
        if self._hang_timeout and outage >= BRIEF_OUTAGE_SECONDS:
            most = max(0.0, self._hang_timeout - outage)
            self._quiet_for = [min(quiet, most) for quiet in self._quiet_for]
            if self.overdue is Overdue.NEXT_STEP:
                self.overdue = None

    def sample(self, reaction: Reaction, alive: Sequence[WorkerRecord]) -> None:
        self._clock += self._pause
        for local_rank, counter in enumerate(reaction.counters):
            if counter.calls != self._calls[local_rank]:
                self.last_step_at = reaction.now
                self._on_step(local_rank, counter.calls)
            elif counter.is_stepping:
                self._quiet_for[local_rank] += self._pause

        is_stalled = any(
            reaction.counters[worker.local_rank].is_stepping
            and self._quiet_for[worker.local_rank] >= (self._hang_timeout or NEVER)
            for worker in alive
        )
        self.overdue = Overdue.NEXT_STEP if is_stalled else None
        self._await_first_step(reaction, alive)
        self.quiet.sample(reaction, self._pause, alive)
        self.tell_progress(reaction)
        self._plan_sample(reaction.now)

    def tell_progress(self, reaction: Reaction) -> None:
        self._follow_first_worker(reaction)
        if self._assignment.host_rank == 0 and self._history:
            self._send_progress(reaction)

    def _plan_sample(self, now: float) -> None:
        self._pause = self._interval
        if self._assignment.host_rank == 0 and not self._history:
            self._pause = min(self._interval, max(_FIRST_SAMPLE_SECONDS, self._clock / 10))
        self.deadline = now + self._pause

    def _await_first_step(self, reaction: Reaction, alive: Sequence[WorkerRecord]) -> None:
        counters = (reaction.counters[worker.local_rank] for worker in alive)
        stepped = [counter.calls or counter.inferred for counter in counters]
        if self._clock >= self._first_step_timeout and not all(stepped):
            self.overdue = Overdue.FIRST_STEP
        if self._clock >= self._notice_at:
            self._notice_at = NEVER
            if stepped and not any(stepped):
                reaction.say(
                    f"no step has been seen in {_NO_STEP_NOTICE_SECONDS:g} s, so --hang-timeout "
                    "doesn't apply yet. If the script is training, call session.step() in its loop."
                )

    def _on_step(self, local_rank: int, calls: int) -> None:
        self.longest_gap = max(self.longest_gap, self._quiet_for[local_rank])
        self._calls[local_rank], self._quiet_for[local_rank] = calls, 0.0

    def _follow_first_worker(self, reaction: Reaction) -> None:
        """Its own calls of step() win over what its optimizers or jitted functions show."""
        counter = reaction.counters[0]
        if counter.calls and self._is_inferred:
            self._is_inferred = False
            self._history.clear()
        steps = counter.calls or counter.inferred
        if steps != (self._history[-1][1] if self._history else 0):
            self.last_step_at = reaction.now
            self._first_step_at = min(self._first_step_at, self._clock)
            self._history.append((self._clock, steps))

    def _send_progress(self, reaction: Reaction) -> None:
        (ended, last), rate = self._history[-1], _usual_rate(self._history)
        counter, generation = reaction.counters[0], self._assignment.generation
        progress = Progress(
            generation,
            counter.step,
            rate,
            first_step=counter.first_step,
            is_irregular=counter.is_irregular,
        )
        if self._is_inferred:
            progress = Progress(generation, counter.step + last, rate, is_inferred=True)
        if progress != self._sent:
            self._sent = progress
            reaction.send(replace(progress, age=self._clock - ended))


def _usual_rate(history: Sequence[tuple[float, int]]) -> float:
    """Steps a second, without the pauses."""
    gaps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(history) if b[0] > a[0]]
    if not gaps:
        return 0.0
    longest = _PAUSE_RATIO * median_low(seconds for seconds, _ in gaps)
    seconds, steps = map(sum, zip(*(gap for gap in gaps if gap[0] <= longest), strict=True))
    return float(steps / seconds)
