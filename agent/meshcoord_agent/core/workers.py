"""One generation's workers on this host: a record for each, and how each has ended."""

from __future__ import annotations

import signal
from dataclasses import dataclass, replace
from enum import Enum, auto

from meshcoord_agent.core.diagnosis import places
from meshcoord_agent.core.diagnosis.exits import (
    Diagnosis,
    behind_shell,
    explain_cut_short,
    explain_exit,
    from_report,
)
from meshcoord_agent.core.effects import CollectOutput, StartWorker
from meshcoord_agent.core.events import (
    Handler,
    OutputCollected,
    Raised,
    Saving,
    ScriptFailed,
    ScriptReturned,
)
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_protocol.errors import EXIT_FAILED, exit_code_for_signal
from meshcoord_protocol.failure import Activity, Exits, Failure, FailureKind, Stack
from meshcoord_protocol.job import Assignment, Report, Worker
from meshcoord_protocol.rules.failure_priority import likelier_cause

# A scheduler that signals every process of a job may reach us this much later than a worker.
SIGTERM_SPREAD = 0.1
# For a script that has failed to exit by itself, with whatever code its wrapper or handlers choose.
_FAILING_SECONDS = 2.0
_ENDED_BY_SIGTERM = (-signal.SIGTERM, exit_code_for_signal(signal.SIGTERM))
# The last is from a wrapper in Python that exits with its child's `returncode`.
_CLEAN_AFTER_SIGTERM = (None, 0, *_ENDED_BY_SIGTERM, -signal.SIGTERM % 256)


class WorkerState(Enum):
    NOT_STARTED = auto()
    # The keeper has been asked for it.
    STARTING = auto()
    RUNNING = auto()
    # We have signalled it. However it exits now, it hasn't finished.
    STOPPING = auto()
    # Someone else's SIGTERM has ended it. That is no failure if the agent is about to get one too.
    TERMINATED = auto()
    # It has exited, and its output will tell how it failed.
    DIAGNOSING = auto()
    # It has exited with 0 of its own accord.
    FINISHED = auto()
    # It has exited because it was asked to.
    STOPPED = auto()
    FAILED = auto()


_S = WorkerState
_NEXT_STATES = {
    _S.NOT_STARTED: {_S.STARTING},
    _S.STARTING: {_S.RUNNING, _S.STOPPING},
    _S.RUNNING: {_S.STOPPING, _S.TERMINATED, _S.DIAGNOSING, _S.FINISHED, _S.STOPPED, _S.FAILED},
    _S.STOPPING: {_S.STOPPED},
    _S.TERMINATED: {_S.DIAGNOSING, _S.STOPPED},
    _S.DIAGNOSING: {_S.FINISHED, _S.STOPPED, _S.FAILED},
    _S.FINISHED: set(),
    # It was failing before we signalled it, or didn't stop cleanly.
    _S.STOPPED: {_S.DIAGNOSING, _S.FAILED},
    _S.FAILED: set(),
}


@dataclass(eq=False)
class WorkerRecord:
    """All that the agent knows of one worker."""

    local_rank: int
    rank: int
    state: WorkerState = WorkerState.NOT_STARTED
    # 0 until the keeper has said.
    pid: int = 0
    called_init: bool = False
    report: Report | None = None
    # The exception that has ended its script.
    raised: Raised | None = None
    # When to stop waiting for its exit, once its script has failed.
    fails_at: float = NEVER
    # The code with which its script has failed. A wrapper's may differ.
    script_status: int | None = None
    # When a script of its that had peers last returned.
    returned_at: float = -NEVER
    # The process of its script, while that is through and has yet to exit.
    exiting_pid: int = 0
    # Its own Python has come to its end with no uncaught exception.
    has_ended_quietly: bool = False
    # Someone else has sent it SIGTERM, and it asks for all ranks to stop.
    got_sigterm: bool = False
    # We have signalled its process group, which may outlast it.
    was_signalled: bool = False
    # What we sent it, if anything.
    signum: signal.Signals | None = None
    handler: Handler = Handler.IDLE
    saving: Saving | None = None
    # Its handler was called, and didn't return.
    ended_in_handler: bool = False
    # When and why we killed it, if it was meant to stop cleanly.
    cut_short: str = ""
    # We killed it while it was saving, or running a handler that may have been.
    lost_save: bool = False
    # Its handler was called in the middle of a save.
    was_interrupted: bool = False
    exit_status: int | None = None
    # A worker that has lost a peer gets this while it is still alive.
    failure: Diagnosis | None = None
    # Where it was as it failed. It has no ranks.
    place: Stack | None = None
    log: str = ""
    # For TERMINATED: when to stop expecting a signal of our own.
    deadline: float = NEVER

    @property
    def is_alive(self) -> bool:
        return self.state is _S.RUNNING or self.state is _S.STOPPING

    @property
    def is_failing(self) -> bool:
        """Whether its script has failed, and its process is still there."""
        return self.is_alive and self.raised is not None

    @property
    def has_ended(self) -> bool:
        """Whether it has exited, and we know what that means."""
        return self.state in (_S.FINISHED, _S.STOPPED, _S.FAILED)

    @property
    def has_lost_peer(self) -> bool:
        """Whether that is what its script has failed with."""
        return bool(self.raised and from_report(self.raised).lost_peer)

    @property
    def is_own_failure(self) -> bool:
        """Whether it is failing, and not because it has lost a peer."""
        return self.is_failing and not self.has_lost_peer

    @property
    def is_cleaning_up(self) -> bool:
        """Whether its script's threads or exit handlers are running, and are worth waiting for."""
        return self.handler is Handler.CLEANING_UP and (
            self.is_own_failure or self.ended_in_handler
        )

    @property
    def unclean_status(self) -> int | None:
        """How it exited after SIGTERM, if that shows that its handler or its save has failed."""
        if self.exit_status in _ENDED_BY_SIGTERM and self.script_status:
            return self.script_status  # The other is a wrapper's.
        is_clean = self.signum is not signal.SIGTERM or self.exit_status in _CLEAN_AFTER_SIGTERM
        return None if is_clean else self.exit_status

    def move_to(self, state: WorkerState) -> None:
        assert state in _NEXT_STATES[self.state], f"rank {self.rank}: {self.state} to {state}"
        self.state, self.deadline = state, NEVER

    def expect_exit(self) -> None:
        """Note that it has been signalled."""
        self.was_signalled = True
        if self.state in (_S.STARTING, _S.RUNNING):
            self.move_to(_S.STOPPING)


class WorkerGroup:
    """The workers by local rank, and the likeliest cause among this host's failures."""

    def __init__(self, assignment: Assignment, host: str, is_wrapped: bool) -> None:
        self.all = [WorkerRecord(*each) for each in enumerate(assignment.ranks)]
        self.failure: Failure | None = None
        self.process_groups_are_empty = False
        self._generation = assignment.generation
        self._host = host
        self._is_wrapped = is_wrapped

    @property
    def started(self) -> list[WorkerRecord]:
        return [worker for worker in self.all if worker.pid]

    @property
    def alive(self) -> list[WorkerRecord]:
        return [worker for worker in self.all if worker.pid and worker.is_alive]

    @property
    def any_was_signalled(self) -> bool:
        return any(worker.was_signalled for worker in self.all)

    @property
    def deadline(self) -> float:
        return min(min(worker.deadline, worker.fails_at) for worker in self.all)

    def in_state(self, state: WorkerState) -> list[WorkerRecord]:
        return [worker for worker in self.all if worker.state is state]

    @property
    def for_status(self) -> tuple[Worker, ...]:
        return tuple(
            Worker(w.local_rank, w.pid, w.report, w.called_init, w.log) for w in self.started
        )

    @property
    def exits(self) -> Exits:
        return Exits(
            clean=tuple(worker.rank for worker in self.in_state(_S.FINISHED)),
            victims=tuple(w.rank for w in self.all if w.failure and w.failure.lost_peer),
            failed=tuple(w.rank for w in self.all if w.failure and not w.failure.lost_peer),
            cut_short=tuple(
                w.rank
                for w in self.all
                if w.lost_save or (w.was_interrupted and w.ended_in_handler)
            ),
            places=self._places(),
        )

    def _places(self) -> tuple[Stack, ...]:
        ranks: dict[Stack, list[int]] = {}
        for worker in self.all:
            if worker.place and worker.failure:
                ranks.setdefault(worker.place, []).append(worker.rank)
        return tuple(replace(place, ranks=tuple(its)) for place, its in ranks.items())

    def start_next(self, reaction: Reaction) -> None:
        """Start one at a time, so that neither our buffer nor the keeper's can fill."""
        waiting = self.in_state(_S.NOT_STARTED)
        if waiting and not self.in_state(_S.STARTING):
            waiting[0].move_to(_S.STARTING)
            reaction.do(StartWorker(waiting[0].local_rank))

    def on_start(self, worker: WorkerRecord, pid: int, log: str) -> None:
        worker.pid, worker.log, self.process_groups_are_empty = pid, log, False
        if worker.state is _S.STARTING:
            worker.move_to(_S.RUNNING)

    def on_script_failed(
        self, reaction: Reaction, worker: WorkerRecord, news: ScriptFailed
    ) -> None:
        may_be_helper = news.pid != worker.pid and not news.has_peers
        if may_be_helper and worker.state is _S.RUNNING:
            return
        if worker.is_failing or news.raised.exit_code in _CLEAN_AFTER_SIGTERM:
            return
        worker.script_status = news.raised.exit_code
        if worker.state in (_S.STARTING, _S.RUNNING):
            worker.raised = news.raised
            worker.fails_at = reaction.now + (0 if worker.has_lost_peer else _FAILING_SECONDS)
        elif worker.state is _S.DIAGNOSING and not may_be_helper:
            worker.raised = worker.raised or news.raised  # Its exit has overtaken the news.

    def on_script_returned(self, now: float, worker: WorkerRecord, news: ScriptReturned) -> None:
        if news.has_peers:
            worker.returned_at = now
        if news.pid == worker.pid or news.has_peers or news.has_trained:  # Or else it is a helper.
            worker.exiting_pid = news.pid

    def on_failed_script_exit(self, worker: WorkerRecord, pid: int) -> None:
        """Leave it to the wrapper, if there is one, whether that was the worker's failure."""
        if pid != worker.pid and worker.state is _S.RUNNING and not worker.failure:
            worker.raised, worker.script_status, worker.fails_at = None, None, NEVER

    def on_handler(self, worker: WorkerRecord, handler: Handler) -> None:
        worker.handler = handler
        if handler in (Handler.RUNNING, Handler.RETURNED):
            worker.ended_in_handler = handler is Handler.RUNNING

    def on_exit(self, reaction: Reaction, worker: WorkerRecord, status: int) -> None:
        worker.exit_status, worker.fails_at = status, NEVER
        if status == 0 and not worker.has_lost_peer:
            worker.raised = None
        if worker.state is _S.STOPPING:
            worker.move_to(_S.STOPPED)
        elif status in _ENDED_BY_SIGTERM:
            worker.move_to(_S.TERMINATED)
            worker.deadline = reaction.now + SIGTERM_SPREAD
        elif status == 0 and worker.failure:
            worker.move_to(_S.FAILED)  # An exit handler can't take back what we have reported.
        elif status == 0 and not worker.raised:
            self._end_cleanly(reaction, worker)
        else:
            self._diagnose(reaction, worker)

    def on_output(self, reaction: Reaction, output: OutputCollected) -> None:
        worker = self.all[output.local_rank]
        self._note_place(reaction, worker, output.stack)
        # A script that has failed may have exited with 0, or not at all.
        status = output.status or (worker.raised.exit_code if worker.raised else 0)
        if self._is_wrapped and not worker.raised:
            status = behind_shell(status)
        if output.status is not None:
            how = explain_exit(status, output, worker.raised, worker.has_ended_quietly)
            self._blame(worker, how)
            worker.move_to(_S.FAILED)
        elif worker.is_failing:
            self._blame(worker, explain_exit(status, output, worker.raised))

    def settle_failing(self, reaction: Reaction, is_halting: bool) -> None:
        """Report the scripts that have failed and don't exit. NCCL's teardown never lets them."""
        for worker in self.all:
            if worker.fails_at != NEVER and (is_halting or reaction.now >= worker.fails_at):
                worker.fails_at = NEVER
                reaction.do(CollectOutput(worker.local_rank, status=None))

    def settle_terminated(self, reaction: Reaction, is_halting: bool, gracefully: bool) -> None:
        """Decide of each worker that SIGTERM has ended whether it failed or was stopped."""
        for worker in self.in_state(_S.TERMINATED):
            if gracefully:
                worker.expect_exit()
                worker.move_to(_S.STOPPED)
            elif is_halting or reaction.now >= worker.deadline:
                self._diagnose(reaction, worker)

    def on_all_killed(self, reaction: Reaction, gracefully: bool) -> None:
        """Settle those that we stopped. How they went matters only if nothing else had failed."""
        for worker in self.in_state(_S.STOPPING):
            worker.move_to(_S.STOPPED)
        for worker in self.in_state(_S.STOPPED):
            worker.fails_at = NEVER
            if worker.failure:
                worker.move_to(_S.FAILED)
            elif gracefully and (status := worker.unclean_status):
                worker.move_to(_S.DIAGNOSING)
                reaction.do(CollectOutput(worker.local_rank, status))
            elif worker.raised:  # It was already failing.
                self._blame(worker, from_report(worker.raised))
                worker.move_to(_S.FAILED)
            elif worker.cut_short:
                self._blame(worker, explain_cut_short(worker.cut_short))
                worker.move_to(_S.FAILED)

    def blame_host(self, kind: FailureKind, why: str) -> None:
        """Record a failure that is no one worker's."""
        self._consider(None, Diagnosis(kind, why, EXIT_FAILED))

    def blame_own_step(self) -> None:
        why = "code 0, but perhaps at another step than the other hosts: no coordinator named one"
        self._consider(
            self.all[0].rank, Diagnosis(FailureKind.EXIT, why, EXIT_FAILED, cut_short=True)
        )

    def _note_place(self, reaction: Reaction, worker: WorkerRecord, stack: bytes) -> None:
        raised, counter = worker.raised, reaction.counters[worker.local_rank]
        frames = places.in_traceback(raised.traceback) if raised else places.in_stack(stack)
        if frames:
            steps = counter.calls or counter.inferred
            worker.place = Stack((), frames, Activity.EXITED, steps, places.overlaps(stack))

    def _diagnose(self, reaction: Reaction, worker: WorkerRecord) -> None:
        worker.move_to(_S.DIAGNOSING)
        reaction.do(CollectOutput(worker.local_rank, worker.exit_status))

    def _end_cleanly(self, reaction: Reaction, worker: WorkerRecord) -> None:
        counter = reaction.counters[worker.local_rank]
        was_asked = worker.got_sigterm or counter.saw_stop or counter.is_leaving
        worker.move_to(_S.STOPPED if was_asked else _S.FINISHED)

    def _blame(self, worker: WorkerRecord, how: Diagnosis) -> None:
        if how.lost_peer and worker.ended_in_handler:
            how = replace(how, cut_short=True)
        worker.failure = how
        self._consider(worker.rank, how)

    def _consider(self, rank: int | None, how: Diagnosis) -> None:
        failure = Failure(
            generation=self._generation,
            kind=how.kind,
            host=self._host,
            rank=rank,
            detail=how.detail,
            exit_code=how.exit_code,
            lost_peer=how.lost_peer,
            output=how.output,
            cut_short=how.cut_short,
            hardware=how.hardware,
            is_permanent=how.is_permanent,
            is_io=how.is_io,
            timed_out=how.timed_out,
            is_mismatch=how.is_mismatch,
            far_end=how.far_end,
        )
        self.failure = likelier_cause(self.failure, failure)
