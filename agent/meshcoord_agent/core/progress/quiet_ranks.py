"""The ranks that have stood still for so long that the coordinator should look at the job."""

from __future__ import annotations

from collections.abc import Iterable

from meshcoord_agent.core.events import WorkerStill
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_agent.core.workers import WorkerRecord
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.stalls import REPORT_SECONDS

# Short enough to prove a deadlock within 15 s, and long enough that few healthy waits reach it.
_WAIT_SECONDS = 4.0


class QuietRanks:
    """Its times add up the step monitor's pauses, so they stand still on a suspended host."""

    def __init__(self, assignment: Assignment, hang_timeout: float | None) -> None:
        self.ranks: tuple[int, ...] = ()
        # By local rank: seconds since it made a step, or asked us for anything.
        self.idle = [0.0] * len(assignment.ranks)
        # By local rank, and known only for --hang-timeout auto.
        self.rest = (0.0,) * len(assignment.ranks)
        # Between two steps of any worker. It is carried from one generation to the next.
        self.longest_pause = 0.0
        self._steps = [0] * len(assignment.ranks)
        self._since_step = [0.0] * len(assignment.ranks)
        # For each worker that stands still: for how long, and whether it waits for other ranks.
        self._still: dict[int, tuple[float, bool]] = {}
        self._wait_seconds = min(_WAIT_SECONDS, hang_timeout or NEVER)
        self._has_peers = assignment.world_size > 1

    def on_still(self, news: WorkerStill) -> None:
        self._still[news.local_rank] = news.seconds, news.is_waiting and self._has_peers

    def on_moved(self, local_rank: int) -> None:
        self._still.pop(local_rank, None)

    def on_request(self, local_rank: int) -> None:
        """To its monitor, one barrier after another looks like a single wait."""
        if local_rank < len(self.idle):
            self.idle[local_rank] = 0.0

    def sample(self, reaction: Reaction, pause: float, alive: Iterable[WorkerRecord]) -> None:
        for local_rank, counter in enumerate(reaction.counters):
            steps = counter.calls + counter.inferred
            self._since_step[local_rank] += pause if self._steps[local_rank] else 0.0
            has_stepped, self._steps[local_rank] = steps != self._steps[local_rank], steps
            if has_stepped:
                self.longest_pause = max(self.longest_pause, self._since_step[local_rank])
                self._since_step[local_rank] = 0.0
            self.idle[local_rank] = 0.0 if has_stepped else self.idle[local_rank] + pause
        self._still = {key: (s + pause, waits) for key, (s, waits) in self._still.items()}
        self.ranks = tuple(w.rank for w in alive if self._is_quiet(reaction, w))

    def _is_quiet(self, reaction: Reaction, worker: WorkerRecord) -> bool:
        local_rank = worker.local_rank
        if worker.exiting_pid and self.idle[local_rank] >= self._wait_seconds:
            return True
        seconds, is_waiting = self._still.get(local_rank, (0.0, False))
        seconds = min(seconds, self.idle[local_rank])
        if is_waiting:
            return seconds >= self._wait_seconds
        # Only a script that calls step() has told us that it isn't in a long last phase.
        is_stepping = reaction.counters[local_rank].is_stepping
        is_resting = min(self.rest[local_rank], self.idle[local_rank]) >= _WAIT_SECONDS
        return is_stepping and (is_resting or seconds >= REPORT_SECONDS - _WAIT_SECONDS)
