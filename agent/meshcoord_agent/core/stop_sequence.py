"""The steps by which one generation's workers are brought to exit, before the rest is killed.

Nothing has failed:    HOLDING -> AWAITING_STEP -> SAVING -> OVER
Something has failed:  AWAITING_CAUSE -> AWAITING_EXIT -> OVER
                                           ^  v
                                      AWAITING_HANDLERS
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from signal import SIGKILL, SIGTERM, Signals

from meshcoord_agent.core.effects import HoldSteps, KillScripts, ReleaseSteps, SignalWorker
from meshcoord_agent.core.events import Handler, Saving
from meshcoord_agent.core.progress.step_monitor import StepMonitor
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_agent.core.workers import WorkerGroup, WorkerRecord
from meshcoord_protocol.agent import Urgency
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.text import named_ranks

# What workers get without a --shutdown-timeout, before and after they have seen should_stop.
EXIT_SECONDS, SAVE_SECONDS = 30.0, 900.0
# For the rank that caused a failure to finish unwinding, when only its victims have been seen.
_PATIENT_SECONDS = 5.0
# From SIGTERM to SIGKILL, once a peer has failed.
_PROMPT_SECONDS = 0.5
# A worker writes its count and then reads our order. This pause stands in for the memory fence
# between the two that Python doesn't have.
_FENCE_SECONDS = 0.002
# For the coordinator to name the step. It may first have to lose a host, or be replaced itself.
_HOLD_SECONDS = 20.0
# The same, where none of our workers has made a step yet.
_IDLE_HOLD_SECONDS = 2.0
_NOTICE_SECONDS = 2.0


class StopState(Enum):
    NOT_BEGUN = auto()
    # The workers have been told to wait in their next step(), and may not have seen that yet.
    HOLDING = auto()
    # They are held, until the coordinator names the step at which all ranks will stop.
    AWAITING_STEP = auto()
    # They have the shutdown timeout to reach that step, save and exit.
    SAVING = auto()
    # Only victims have been seen, so the rank that is the cause may still be failing.
    AWAITING_CAUSE = auto()
    # They have been signalled, and have a moment to exit.
    AWAITING_EXIT = auto()
    # A script is saving, or in a handler of that signal or its exit. It has the shutdown timeout.
    AWAITING_HANDLERS = auto()
    OVER = auto()


class StopSequence:
    """The state of a stop: what was asked for, how far it has got, and when to kill."""

    def __init__(
        self, workers: WorkerGroup, steps: StepMonitor, timeout: float | None, is_only_host: bool
    ) -> None:
        """Prepare for a stop that may come. `timeout` is --shutdown-timeout."""
        self.state = StopState.NOT_BEGUN
        self.deadline = NEVER
        # None until a stop is asked for.
        self.urgency: Urgency | None = None
        self.began_gracefully = False
        # The most calls of step() that any held worker has made.
        self.held_at: int | None = None
        self._workers = workers
        self._steps = steps
        self._timeout = timeout
        self._exit_seconds = EXIT_SECONDS if timeout is None else timeout
        self._is_only_host = is_only_host
        self._signum = SIGTERM
        self._stop_at: int | None = None
        self._peer_failed_at = NEVER
        self._saving_since = NEVER
        self._has_given_notice = False
        # The step that we named for want of a coordinator's, in a job of several hosts.
        self._own_step: int | None = None

    @property
    def is_at_own_step(self) -> bool:
        """Whether our workers may have saved another step than their peers."""
        return self._own_step not in (None, self._stop_at)

    def ask(
        self, now: float, urgency: Urgency, signum: Signals = SIGTERM, stop_at: int | None = None
    ) -> None:
        """Ask for a stop, or hurry one along. The first request decides which way it goes."""
        if self.urgency is None:
            self._signum, self.began_gracefully = signum, urgency is Urgency.GRACEFUL
        if urgency is not Urgency.GRACEFUL:
            self._peer_failed_at = min(self._peer_failed_at, now)
        self.urgency = max(urgency, self.urgency or urgency)
        if stop_at is not None:
            self._stop_at = stop_at

    def proceed(self, reaction: Reaction) -> None:
        """Move on as far as can be done without waiting."""
        before = None
        while self.state is not before:
            before = self.state
            self._move_on(reaction)

    def _move_on(self, reaction: Reaction) -> None:
        is_due = reaction.now >= self.deadline
        match self.state:
            case StopState.NOT_BEGUN if self.began_gracefully:
                self._hold(reaction)
            case StopState.HOLDING if is_due:
                self._count_steps(reaction)
            case StopState.AWAITING_STEP:
                if is_due or self._stop_at is not None or self._nothing_to_wait_for():
                    self._release(reaction)
            case StopState.SAVING:
                self._await_saving(reaction)

            case StopState.NOT_BEGUN:
                self._enter(StopState.AWAITING_CAUSE)
            case StopState.AWAITING_CAUSE if self.urgency is Urgency.NOW:
                self._enter(StopState.OVER)
            case StopState.AWAITING_CAUSE:
                self._await_cause(reaction)
            case StopState.AWAITING_EXIT if is_due or self._nothing_to_wait_for():
                goes_on = self._handlers() and not self._nothing_to_wait_for()
                self._make_way_for_traps(reaction)
                self._enter(StopState.AWAITING_HANDLERS if goes_on else StopState.OVER)
            case StopState.AWAITING_HANDLERS:
                self._await_handlers(reaction)

    def _enter(self, state: StopState, deadline: float = NEVER) -> None:
        self.state, self.deadline = state, deadline

    def _hold(self, reaction: Reaction) -> None:
        # Only a worker that has come through init() can be about to make its first step.
        by_step = self._signum is SIGTERM
        self._signal(reaction, [w for w in self._workers.alive if not (by_step and w.report)])
        reaction.do(HoldSteps())
        self._enter(StopState.HOLDING, reaction.now + _FENCE_SECONDS)

    def _count_steps(self, reaction: Reaction) -> None:
        self.held_at = max(counter.calls for counter in reaction.counters)
        if self._signum is not SIGTERM:
            # Our workers have had that signal, so their peers would wait for them in vain.
            if self.held_at and not self._is_only_host:
                why = f"its agent got {self._signum.name}"
                self._workers.blame_host(FailureKind.HOST_LOST, why)
            self._begin_saving(reaction, stop_at=0)
        elif self._is_only_host:
            self._release(reaction)
        else:
            patience = _HOLD_SECONDS if self.held_at else _IDLE_HOLD_SECONDS
            self._enter(StopState.AWAITING_STEP, reaction.now + patience)

    def _release(self, reaction: Reaction) -> None:
        stop_at = self._stop_at
        if stop_at is None:
            stop_at = self.held_at + 1 if self.held_at else 0
            if stop_at and not self._is_only_host and not self._nothing_to_wait_for():
                self._own_step = stop_at
                reaction.say("the coordinator has named no step; ours may differ from other hosts'")
        if not stop_at:
            self._signal(reaction, self._workers.started)
        self._begin_saving(reaction, stop_at)

    def _begin_saving(self, reaction: Reaction, stop_at: int) -> None:
        reaction.do(ReleaseSteps(stop_at))
        self._saving_since = reaction.now
        self._enter(StopState.SAVING)

    def _await_saving(self, reaction: Reaction) -> None:
        if self._nothing_to_wait_for():
            self._enter(StopState.OVER)
            return

        saw_stop = any(counter.saw_stop for counter in reaction.counters)
        workers_know = saw_stop or self._workers.any_was_signalled
        allowed = self._seconds_allowed(saw_stop)
        kill_at = self._saving_since + allowed
        alive = self._workers.alive
        have_saved = alive and all(_is_in_teardown(reaction, worker) for worker in alive)
        if have_saved and reaction.now >= self._peer_failed_at + _PATIENT_SECONDS:
            self._enter(StopState.OVER)  # Their runtime's teardown waits for that peer.
            return
        if not workers_know:
            # Once a peer has failed, they are unlikely to reach the step.
            kill_at = min(kill_at, self._peer_failed_at + _PATIENT_SECONDS)

        if self._is_time_up(reaction, kill_at, f"{allowed:g} s for the workers to exit"):
            why = self._why_no_longer(workers_know)
            reaction.say(f"killing the workers; {why}")
            if workers_know or self._peer_failed_at == NEVER:
                for worker in self._workers.started:
                    worker.lost_save = worker.saving is not None
                    if worker.is_alive or worker.lost_save or worker.handler is not Handler.IDLE:
                        worker.cut_short = f"when its {allowed:g} s to stop were up; {why}"
            self._enter(StopState.OVER)

    def _await_cause(self, reaction: Reaction) -> None:
        alive = self._workers.alive
        # A script that has ended early is the likely cause, and only its exit can show that.
        exits_by = (each.returned_at + min(EXIT_SECONDS, self._exit_seconds) for each in alive)
        self.deadline = max([self._peer_failed_at + _PATIENT_SECONDS, *exits_by])
        if reaction.now >= self.deadline or self.urgency is not Urgency.PATIENT or not alive:
            self._signal(reaction, self._workers.started)
            self._saving_since = reaction.now
            self._enter(StopState.AWAITING_EXIT, reaction.now + _PROMPT_SECONDS)

    def _await_handlers(self, reaction: Reaction) -> None:
        if not (handlers := self._handlers()) or self._nothing_to_wait_for():
            # Its files may not have been flushed yet.
            self._enter(StopState.AWAITING_EXIT, reaction.now + _PROMPT_SECONDS)
            return
        allowed = self._exit_seconds
        if self._is_time_up(
            reaction, self._saving_since + allowed, f"{allowed:g} s for {handlers}"
        ):
            reaction.say(f"cutting {handlers} short; --shutdown-timeout would give it longer")
            for worker in self._workers.started:
                worker.lost_save = bool(_busy_with(worker))
            self._enter(StopState.OVER)

    def _make_way_for_traps(self, reaction: Reaction) -> None:
        for worker in self._workers.started:
            if worker.saving is Saving.TRAP and worker.handler < Handler.RUNNING:
                reaction.do(KillScripts(worker.local_rank))

    def _handlers(self) -> str:
        """The scripts' saves and handlers that are running, in words. Empty if there are none."""
        running: dict[str, list[int]] = {}
        for worker in self._workers.started:
            running.setdefault(_busy_with(worker), []).append(worker.rank)
        named = (f"the {what} of {named_ranks(ranks)}" for what, ranks in running.items() if what)
        return " and ".join(named)

    def _is_time_up(self, reaction: Reaction, kill_at: float, how_long: str) -> bool:
        """If it isn't, set the deadline, and say what we wait for once that takes a while."""
        if reaction.now >= kill_at:
            return True
        notice_at = self._saving_since + _NOTICE_SECONDS
        if not self._has_given_notice and reaction.now >= notice_at:
            self._has_given_notice = True
            failure = self._workers.failure
            cause = f"{failure}; " if failure and not failure.lost_peer else ""
            reaction.say(f"{cause}waiting up to {how_long}")
        self.deadline = kill_at if self._has_given_notice else min(kill_at, notice_at)
        return False

    def _seconds_allowed(self, saw_stop: bool) -> float:
        if self._timeout is not None:
            return self._timeout
        if saw_stop:
            return SAVE_SECONDS
        # The step at which to stop may be two steps away.
        return EXIT_SECONDS + round(2 * self._steps.longest_gap)

    def _why_no_longer(self, workers_know: bool) -> str:
        if workers_know:
            return "--shutdown-timeout would give them longer"
        if self._peer_failed_at != NEVER:
            return "a peer has failed, so they can't stop at one step"
        return "they call session.step(), but have not seen session.should_stop in time"

    def _nothing_to_wait_for(self) -> bool:
        workers = self._workers
        if self.urgency is Urgency.NOW or workers.process_groups_are_empty:
            return True
        # A wrapper that we signalled may have died, and left the script still saving.
        return not workers.alive and not workers.any_was_signalled

    def _signal(self, reaction: Reaction, workers: Iterable[WorkerRecord]) -> None:
        for worker in workers:
            counter = reaction.counters[worker.local_rank]
            if worker.was_signalled or (counter.is_leaving and self.began_gracefully):
                continue
            if not worker.is_alive and self._workers.process_groups_are_empty:
                continue
            # SIGTERM would cut its exit handlers short, or lose what it has yet to flush.
            if worker.is_own_failure:
                continue
            worker.expect_exit()
            # step() made it survive SIGTERM. Without that, it would have died at once.
            only_survives = counter.is_stepping and not counter.handles_sigterm
            signum = SIGKILL if self._signum is SIGTERM and only_survives else self._signum
            worker.signum = signum
            reaction.do(SignalWorker(worker.local_rank, worker.pid, signum, self._exit_seconds / 2))


def _busy_with(worker: WorkerRecord) -> str:
    if worker.handler is Handler.RUNNING or worker.saving is Saving.TRAP:
        return "SIGTERM handler"
    if worker.is_cleaning_up:
        return "threads and exit handlers"
    return "save" if worker.saving else ""


def _is_in_teardown(reaction: Reaction, worker: WorkerRecord) -> bool:
    """Whether its script is through, so that only its runtime keeps it from exiting."""
    if worker.is_failing:
        return not worker.is_cleaning_up
    return reaction.counters[worker.local_rank].is_exiting
