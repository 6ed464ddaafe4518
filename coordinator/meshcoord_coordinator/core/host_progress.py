"""How far each host has got in one generation."""

from collections.abc import Iterable, Sequence

from meshcoord_protocol.agent import HostStatus, Stage
from meshcoord_protocol.job import Progress, Worker


class HostProgress:
    """The hosts that have yet to reach each stage. Agents resend that, so it isn't stored."""

    def __init__(self, hosts: Iterable[str] = ()) -> None:
        self.statuses: dict[str, HostStatus] = {}
        # Kept apart, since a status leaves out workers that haven't changed.
        self.workers: dict[str, Sequence[Worker]] = {}
        self.unstarted = set(hosts)
        self.uninitialized = set(self.unstarted)
        self.unfinished = set(self.unstarted)
        self.unheld = set(self.unstarted)
        self.unhalted = set(self.unstarted)
        self.stalled: set[str] = set()
        # The ranks that stand still, for each host that has any.
        self.quiet: dict[str, tuple[int, ...]] = {}
        # The most steps that any held worker has made. None until a host is held.
        self.held_at: int | None = None
        self.progress: Progress | None = None
        self.progress_at = 0.0
        self.highest_step: int | None = None
        # When to name the ranks whose loss is not finite.
        self.non_finite_due: float | None = None
        self.running_since: float | None = None
        # From then until the halt began.
        self.seconds_run = 0.0

    def update(self, host: str, status: HostStatus) -> None:
        self.statuses[host] = status
        if not status.same_workers:
            self.workers[host] = status.workers
        if status.stage in (Stage.RUNNING, Stage.FINISHED):
            self.unstarted.discard(host)
            if status.initialized:
                self.uninitialized.discard(host)
        if status.finished or status.stage is Stage.FINISHED:
            self.unfinished.discard(host)
        if status.held_at is not None:
            self.unheld.discard(host)
            self.held_at = max(status.held_at, self.held_at or 0)
        if status.highest_step is not None:
            self.on_step(status.highest_step)
        if status.overdue:
            self.stalled.add(host)
        else:
            self.stalled.discard(host)
        if status.quiet:
            self.quiet[host] = status.quiet
        else:
            self.quiet.pop(host, None)
        if status.stage is Stage.HALTED:
            self.stop_waiting_for(host)

    def on_step(self, step: int) -> None:
        if self.highest_step is None or step > self.highest_step:
            self.highest_step = step

    def stop_clock(self, now: float) -> None:
        if self.running_since is not None:
            self.seconds_run, self.running_since = now - self.running_since, None

    def stop_waiting_for(self, host: str) -> None:
        """Stop waiting for a host that has halted or gone. It will never finish."""
        for waited_for in (self.unheld, self.unhalted, self.stalled):
            waited_for.discard(host)
        self.quiet.pop(host, None)
