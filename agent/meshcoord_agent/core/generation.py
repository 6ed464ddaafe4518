"""One generation on this host, from the order to start it until none of its processes is left."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from enum import Enum, auto
from signal import Signals

from meshcoord_agent.core import events
from meshcoord_agent.core.effects import CheckHealth, CloseGeneration, DetachGeneration, HandOver
from meshcoord_agent.core.leftovers import LeftoverWait
from meshcoord_agent.core.progress.step_monitor import StepMonitor, Work
from meshcoord_agent.core.progress.workloads import WorkloadReports
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_agent.core.requests.worker_requests import WorkerRequests
from meshcoord_agent.core.settings import Settings
from meshcoord_agent.core.stop_sequence import StopSequence, StopState
from meshcoord_agent.core.workers import SIGTERM_SPREAD, WorkerGroup, WorkerState
from meshcoord_protocol.agent import HostStatus, Stacks, Stage, Urgency
from meshcoord_protocol.failure import Activity, FailureKind, Stack
from meshcoord_protocol.job import Assignment, FeatureOff
from meshcoord_protocol.stalls import NonFinite, SequenceState
from meshcoord_protocol.text import count, named_ranks

_FINISHED_NOTICE_SECONDS = 2.0
_KILL_REMINDER_SECONDS = 10.0
# With a graceful stop's 30 s before it, a host is given up within a minute.
_KILL_SECONDS = 25.0
_UNKILLABLE = (
    f"its workers are still there {_KILL_SECONDS:g} s after SIGKILL, as happens when a GPU or a "
    "network file system has failed"
)
_HEALTH_SECONDS = 1.0
_UNHURRIED = (None, Urgency.GRACEFUL)


class GenerationState(Enum):
    # It waits for a keeper.
    OPENING = auto()
    # Its workers are being started, or run, or have failed and wait for the coordinator's order.
    RUNNING = auto()
    # All have exited with 0, perhaps from a handler of a SIGTERM that is about to reach us too.
    FINISHING = auto()
    # They have left processes running, which the agent's exit would kill.
    LINGERING = auto()
    # It waits for the other hosts to finish.
    FINISHED = auto()
    # The stop sequence is under way.
    STOPPING = auto()
    # What is left is being killed.
    CLOSING = auto()
    # That has taken so long that the job goes on without this host, until they have gone.
    UNKILLABLE = auto()
    # No process is left. It waits for the last workers' output.
    CLOSED = auto()
    # Its last snapshot is made ready for the disk, or is sent to a host that stays in the job.
    HANDING_OVER = auto()
    # Something has failed, so the accelerators are checked in time for the next plan.
    CHECKING_HEALTH = auto()
    HALTED = auto()


_S = GenerationState


class Generation:
    """The state of one generation here: its workers, their requests, and how they are stopped."""

    def __init__(
        self, settings: Settings, assignment: Assignment, host: str, values: dict[str, bytes]
    ) -> None:
        """`values` are the run's decided values that this host has heard of."""
        self.number = assignment.generation
        self.has_peers = assignment.hosts > 1
        self.state = _S.OPENING
        self.workers = WorkerGroup(assignment, host, settings.is_wrapped)
        self.requests = WorkerRequests(settings, assignment, self.workers, values)
        self.must_hand_over = False
        self._must_settle = settings.spec.has_snapshot_dir
        self.features_off: dict[str, FeatureOff] = {}
        self._settings = settings
        self._assignment = assignment
        self._host = host
        self._steps = StepMonitor(assignment, settings.spec)
        self._workloads = WorkloadReports(assignment)
        self._stop = StopSequence(
            self.workers, self._steps, settings.shutdown_timeout, not self.has_peers
        )
        self._leftovers = LeftoverWait(settings.shutdown_timeout)
        # Of the current state.
        self._deadline = NEVER
        self._closing_since = NEVER
        self._highest_step: int | None = None
        self._non_finite: NonFinite | None = None
        self._has_finished = False
        # The agent was signalled just after the workers had exited, so they didn't finish.
        self._was_cut_short = False

    @property
    def deadline(self) -> float:
        if self.state is _S.HALTED:
            return NEVER
        parts = (self.workers, self.requests, self._steps, self._workloads, self._stop)
        return min(self._deadline, *(part.deadline for part in parts))

    @property
    def is_working(self) -> bool:
        """Whether any worker is yet to start, or runs, or has only just exited."""
        is_over = self.state in (_S.HALTED, _S.UNKILLABLE)
        return not is_over and not all(worker.has_ended for worker in self.workers.all)

    @property
    def is_finishing(self) -> bool:
        return self.state in (_S.FINISHING, _S.LINGERING)

    @property
    def last_step_at(self) -> float:
        return self._steps.last_step_at

    @property
    def work(self) -> Work:
        return self._steps.work

    @property
    def status(self) -> HostStatus:
        return HostStatus(
            self.number,
            self._stage(),
            workers=self.workers.for_status,
            initialized=all(worker.report for worker in self.workers.all),
            failure=self.workers.failure,
            restart=self.requests.restart,
            exits=self.workers.exits,
            finished=self._has_finished,
            signalled=self.requests.rank_asking_for_stop,
            held_at=self._stop.held_at,
            overdue=self._steps.overdue,
            features_off=tuple(self.features_off.values()),
            quiet=self._steps.quiet.ranks,
            non_finite=self._non_finite,
            unkillable=_UNKILLABLE if self.state is _S.UNKILLABLE else "",
            highest_step=self._highest_step if self.state is _S.HALTED else None,
        )

    def follow(self, earlier: Generation) -> None:
        self._steps.quiet.longest_pause = earlier._steps.quiet.longest_pause

    def halt(self, now: float, urgency: Urgency, stop_at: int | None = None) -> None:
        """Begin to end it, or hurry that along."""
        self._stop.ask(now, urgency, stop_at=stop_at)

    def succeed(self, reaction: Reaction) -> None:
        """End it as the job has succeeded. What the script has left running is meant to go on."""
        if self.state is _S.FINISHED:
            reaction.do(DetachGeneration())
            self._enter_closing(reaction.now)

    def leave(self, now: float, urgency: Urgency, signum: Signals) -> None:
        """Halt because the agent has got this signal, and pass that on to the workers."""
        self._stop.ask(now, urgency, signum)
        if self.state is _S.FINISHING:
            self._was_cut_short = True
            self._enter(_S.STOPPING)

    def resend(self, reaction: Reaction, outage: float) -> None:
        """Repeat all but the status, for a new stream whose coordinator may know none of it."""
        self.requests.resend(reaction)
        self._steps.on_new_stream(outage)
        self._steps.tell_progress(reaction)
        self._workloads.send_soon(reaction.now)

    def on_event(self, reaction: Reaction, event: events.GenerationEvent) -> None:
        workers = self.workers
        match event:
            case events.KeeperReady() if self.state is _S.OPENING:
                self._announce(reaction)
                self._steps.start(reaction.now)
                self._enter(_S.RUNNING)
            case events.WorkerStarted(local_rank, pid, log):
                workers.on_start(workers.all[local_rank], pid, log)
            case events.WorkerAsked(number, request):
                self._steps.quiet.on_request(request.local_rank)
                self.requests.on_request(reaction, number, request)
            case events.WorkerHungUp(number):
                self.requests.on_hang_up(reaction, number)
            case events.ScriptFailed(local_rank):
                workers.on_script_failed(reaction, workers.all[local_rank], event)
            case events.FailedScriptExited(local_rank, pid):
                workers.on_failed_script_exit(workers.all[local_rank], pid)
            case events.ScriptReturned(local_rank):
                workers.on_script_returned(reaction.now, workers.all[local_rank], event)
                self._steps.quiet.on_request(local_rank)
            case events.ScriptExited(local_rank, pid) if pid == workers.all[local_rank].exiting_pid:
                workers.all[local_rank].exiting_pid = 0
            case events.LossNotFinite(local_rank, step):
                self._on_non_finite(workers.all[local_rank].rank, step)
            case events.ScriptEnded(local_rank, pid):
                workers.all[local_rank].has_ended_quietly |= pid == workers.all[local_rank].pid
            case events.HandlerChanged(local_rank, handler):
                workers.on_handler(workers.all[local_rank], handler)
            case events.SavingChanged(local_rank, saving):
                workers.all[local_rank].saving = saving
            case events.SaveInterrupted(local_rank):
                workers.all[local_rank].was_interrupted = True
            case events.FeatureWentOff(off, hides_steps):
                self.features_off.setdefault(off.feature, off)
                if hides_steps:
                    self._steps.expect_no_first_step(reaction)
            case events.WorkerStill():
                self._steps.quiet.on_still(event)
            case events.WorkerMoved(local_rank):
                self._steps.quiet.on_moved(local_rank)
            case events.WorkersRested(seconds):
                self._steps.quiet.rest = seconds
            case events.WorkloadChanged(local_rank, workload):
                self._workloads.on_workload(reaction.now, workers.all[local_rank].rank, workload)
            case events.WorkerExited(local_rank, status):
                if status == 0:
                    self.requests.barrier.on_clean_exit(reaction, workers.all[local_rank].rank)
                workers.on_exit(reaction, workers.all[local_rank], status)
            case events.OutputCollected():
                workers.on_output(reaction, event)
            case events.ProcessGroupsEmpty():
                workers.process_groups_are_empty = True
            case events.Leftovers(names):
                self._leftovers.names = names
            case events.GenerationBroke(why):
                if not workers.any_was_signalled:
                    workers.blame_host(FailureKind.INIT, why)
                self.halt(reaction.now, Urgency.NOW)
            case events.GenerationClosed():
                workers.on_all_killed(reaction, self._stop.began_gracefully)
                if self._stop.is_at_own_step and not workers.failure:
                    workers.blame_own_step()
                steps = (counter.step for counter in reaction.counters if counter.calls)
                self._highest_step = max(steps, default=None)
                self._steps.tell_progress(reaction)
                self._enter(_S.CLOSED)
            case events.HandedOver() if self.state is _S.HANDING_OVER:
                self._enter(_S.CLOSED)

    def on_health_checked(self) -> None:
        if self.state is _S.CHECKING_HEALTH:
            self._enter(_S.HALTED)

    def stacks(self, reaction: Reaction, taken: events.StacksTaken) -> Stacks:
        """The answer to Inspect. Workers that are alike share a stack, or a sequence's state."""
        stacks: dict[Stack, list[int]] = defaultdict(list)
        sequences: dict[SequenceState, list[int]] = defaultdict(list)
        idle, certainties = [], []
        samples = {self.workers.all[key].rank: each for key, each in taken.by_local_rank.items()}
        for worker in self.workers.all:
            no_sample = events.WorkerSample((), Activity.EXITED if worker.pid else Activity.UNKNOWN)
            sample = samples.get(worker.rank, no_sample)
            if worker.exiting_pid and sample.activity in (Activity.BUSY, Activity.BLOCKED):
                sample = sample._replace(activity=Activity.EXITING)
            counter = reaction.counters[worker.local_rank]
            steps = counter.calls or counter.inferred
            stacks[Stack((), sample.frames, sample.activity, steps)].append(worker.rank)
            for sequence in sample.sequences:
                sequences[sequence].append(worker.rank)
            certainties.append(sample.certainty)
            idle.append(min(sample.idle, self._steps.quiet.idle[worker.local_rank]))
        return Stacks(
            self.number,
            taken.order.number,
            tuple(replace(each, ranks=tuple(ranks)) for each, ranks in stacks.items()),
            tuple(replace(each, ranks=tuple(ranks)) for each, ranks in sequences.items()),
            tuple(idle),
            taken.saved_in,
            tuple(certainties),
            self._steps.quiet.rest,
            self._steps.quiet.longest_pause,
        )

    def proceed(self, reaction: Reaction) -> None:
        """Do all that the latest event, or the passing of time, has made possible."""
        if self.state is _S.HALTED:
            return
        is_halting = self._stop.urgency is not None
        self.requests.proceed(reaction, is_halting)
        self.workers.settle_terminated(reaction, is_halting, self._stop.began_gracefully)
        self.workers.settle_failing(reaction, is_halting)
        if reaction.now >= self._steps.deadline:
            self._steps.sample(reaction, self.workers.alive)
        self._workloads.proceed(reaction)
        if is_halting and not self.is_finishing and not self._was_cut_short:
            self._has_finished = self._all_have_finished()

        before = None
        while self.state is not before:
            before = self.state
            self._move_on(reaction, is_halting)

    def _move_on(self, reaction: Reaction, is_halting: bool) -> None:
        now, workers = reaction.now, self.workers
        is_due = now >= self._deadline
        match self.state:
            case _S.OPENING if is_halting:
                self._close(reaction)
            case _S.RUNNING if is_halting:
                # A worker that is on its way must get the signal too.
                if self._stop.urgency is Urgency.NOW or not workers.in_state(WorkerState.STARTING):
                    self._enter(_S.STOPPING)
            case _S.RUNNING if self._all_have_finished():
                self._steps.tell_progress(reaction)
                self._enter(_S.FINISHING, now + SIGTERM_SPREAD)
            case _S.RUNNING:
                workers.start_next(reaction)
            case _S.FINISHING if is_due and self._settings.awaits_leftovers:
                self._leftovers.begin(reaction)
                self._enter(_S.LINGERING)
            case _S.FINISHING if is_due or self._stop.urgency is Urgency.NOW:
                self._finish(now)
            case _S.LINGERING:
                if self._leftovers.is_over(reaction, self._stop.urgency not in _UNHURRIED):
                    self._finish(now)
                else:
                    self._deadline = self._leftovers.deadline
            case _S.FINISHED if is_halting:
                self._enter(_S.STOPPING)
            case _S.FINISHED if is_due:
                notice = "this host's workers have finished; waiting for the other hosts"
                reaction.say(notice, is_routine=True)
                self._deadline = NEVER
            case _S.STOPPING:
                self._stop.proceed(reaction)
                if self._stop.state is StopState.OVER:
                    self._close(reaction)
            case _S.CLOSING if now >= self._closing_since + _KILL_SECONDS:
                reaction.say(f"this host is given up: {_UNKILLABLE}")
                self._enter(_S.UNKILLABLE)
            case _S.CLOSING if is_due:
                reaction.say("still waiting for killed workers to leave the kernel")
                self._deadline = self._closing_since + _KILL_SECONDS
            case _S.CLOSED if self._has_to_hand_over():
                reaction.do(HandOver(to_peer=self.must_hand_over))
                self.must_hand_over = self._must_settle = False
                self._enter(_S.HANDING_OVER)
            case _S.HANDING_OVER if self._stop.urgency is Urgency.NOW:
                self._enter(_S.CLOSED)
            case _S.CLOSED if not workers.in_state(WorkerState.DIAGNOSING):
                if workers.failure and self._settings.accelerators:
                    reaction.do(CheckHealth())
                    self._enter(_S.CHECKING_HEALTH, now + _HEALTH_SECONDS)
                else:
                    self._enter(_S.HALTED)
            case _S.CHECKING_HEALTH if is_due:
                self._enter(_S.HALTED)

    def _on_non_finite(self, rank: int, step: int) -> None:
        known = self._non_finite
        if not known or step < known.step:
            self._non_finite = NonFinite(step, (rank,))
        elif step == known.step:
            self._non_finite = NonFinite(step, tuple(sorted({*known.ranks, rank})))

    def _finish(self, now: float) -> None:
        self._has_finished = True
        self._enter(_S.FINISHED, now + _FINISHED_NOTICE_SECONDS if self.has_peers else NEVER)

    def _has_to_hand_over(self) -> bool:
        return (self.must_hand_over or self._must_settle) and self._stop.urgency is not Urgency.NOW

    def _enter(self, state: GenerationState, deadline: float = NEVER) -> None:
        self.state, self._deadline = state, deadline

    def _close(self, reaction: Reaction) -> None:
        for worker in self.workers.all:
            if worker.state is not WorkerState.NOT_STARTED:
                worker.expect_exit()
        reaction.do(CloseGeneration())
        self._enter_closing(reaction.now)

    def _enter_closing(self, now: float) -> None:
        self._closing_since = now
        self._enter(_S.CLOSING, now + _KILL_REMINDER_SECONDS)

    def _all_have_finished(self) -> bool:
        return all(worker.state is WorkerState.FINISHED for worker in self.workers.all)

    def _stage(self) -> Stage:
        if self.state is _S.HALTED:
            return Stage.HALTED
        if self._has_finished:
            return Stage.FINISHED
        return Stage.RUNNING if self.workers.all[-1].pid else Stage.IDLE

    def _announce(self, reaction: Reaction) -> None:
        """Say which ranks we run, before the first worker can print anything."""
        ours = self._assignment
        others = f", one of {ours.hosts}" if ours.hosts > 1 else ""
        where = f"{named_ranks(ours.ranks)} on host {self._host}{others}"
        if self._settings.shares_terminal:
            where = f"{count(ours.world_size, 'rank')} on {count(ours.hosts, 'host')}"
        reaction.say_of_job(
            f"job {self._settings.job}, generation {self.number}: mesh {ours.mesh}, {ours.mode}, "
            f"{where}, runtime {self._settings.spec.runtime}",
            is_routine=True,
        )
