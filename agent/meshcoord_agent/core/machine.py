"""The agent's decisions: every event, and the effects that follow from it.

The coordinator says what this host should be doing, and the core makes it so. An order for the
current generation is passed on at once. An order for any other waits until the current generation
has halted, so that two never overlap.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from signal import SIGINT, Signals

from meshcoord_agent.core import effects, events
from meshcoord_agent.core.device_health import DeviceHealth
from meshcoord_agent.core.generation import Generation, GenerationState
from meshcoord_agent.core.job_messages import JobMessages
from meshcoord_agent.core.outage import Outage
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_agent.core.run_memory import RunMemory
from meshcoord_agent.core.settings import Settings
from meshcoord_agent.core.status_updates import NO_STATUS, StatusUpdates
from meshcoord_protocol.agent import (
    BarrierResult,
    Halt,
    HostStatus,
    Inspect,
    Notice,
    Order,
    Prepare,
    Recall,
    Refusal,
    Stacks,
    Stage,
    Start,
    StoreTrouble,
    Urgency,
    Wait,
    Welcome,
)
from meshcoord_protocol.errors import (
    EXIT_FAILED,
    EXIT_SUCCEEDED,
    Error,
    HostRefused,
    NotFound,
    OutcomeUnknown,
    Unavailable,
    exit_code_for_signal,
)
from meshcoord_protocol.failure import Failure, FailureKind
from meshcoord_protocol.job import Decided, Outcome, Phase, Rendezvous
from meshcoord_protocol.snapshots import Copying, RestoreOffer
from meshcoord_protocol.text import strip_control_characters


class AgentCore:
    """One agent's state, and the one function that changes it: `advance`."""

    def __init__(self, settings: Settings, now: float) -> None:
        # The latest one that was started here. It may have halted.
        self.generation: Generation | None = None
        # The agent was signalled, and will exit as soon as its workers have.
        self.is_leaving = False
        self.memory = RunMemory()
        self._settings = settings
        self._welcome: Welcome | None = None
        # Our status, unless that is the generation's.
        self._idle: HostStatus | None = NO_STATUS
        # The job has gone on since our latest generation, so how that ended is no longer news.
        self._job_has_moved_on = False
        # The latest order that waits for the generation to halt.
        self._pending: Wait | Prepare | Start | Halt | None = None
        # Set once we are to exit, which we do when the generation has halted.
        self._ending: Outcome | Error | None = None
        self._awaits_disk = settings.spec.has_snapshot_dir
        self._is_finishing_on_disk = self._has_exited = False
        self._outage = Outage(settings)
        self._health = DeviceHealth(settings.accelerators, now)
        self._updates = StatusUpdates()
        self._messages = JobMessages(settings.shares_terminal)

    @property
    def deadline(self) -> float:
        """When the core next needs a `Tick`."""
        if self._has_exited:
            return NEVER
        of_generation = self.generation.deadline if self.generation else NEVER
        return min(
            of_generation, self._outage.deadline, self._health.deadline, self._updates.deadline
        )

    @property
    def is_spare(self) -> bool:
        """Whether the job's latest generation is without this host."""
        return self.generation is None or self._job_has_moved_on

    def advance(
        self, event: events.Event, now: float, counters: Sequence[events.StepCounter]
    ) -> list[effects.Effect]:
        """Apply one event. `now` is monotonic, and `counters` are the latest generation's."""
        reaction = Reaction(now, counters)
        if not self._has_exited:
            self._on_event(reaction, event)
            self._proceed(reaction)
        return reaction.effects

    def _on_event(self, reaction: Reaction, event: events.Event) -> None:
        generation = self.generation
        match event:
            case events.Tick():
                pass
            case events.OrderReceived(order):
                self._on_order(reaction, order)
            case events.StreamFailed():
                self._on_stream_failed(reaction, event)
            case events.EndingSignal(signum):
                self._leave(reaction, signum)
            case events.SignalForWorkers(signum):
                if generation:
                    pids = tuple(worker.pid for worker in generation.workers.alive)
                    reaction.do(effects.ForwardSignal(pids, signum))
            case events.HealthChecked(unhealthy):
                self._health.on_checked(unhealthy)
                if generation:
                    generation.on_health_checked()
            case events.RendezvousOpened(order, port, hosted, shared_port):
                assert self._welcome
                host = self._welcome.host_id
                rendezvous = Rendezvous(order.address, port, hosted, host, shared_port)
                self._idle = HostStatus(order.generation, Stage.IDLE, rendezvous)
            case events.RendezvousFailed(order, why):
                failure = Failure(order.generation, FailureKind.INIT, "", None, why, EXIT_FAILED)
                self._idle = HostStatus(order.generation, Stage.IDLE, failure=failure)
            case events.FinishedOnDisk():
                self._awaits_disk = False
            case events.TrainingBeganAnew():
                self._messages.on_began_anew(reaction, self._settings.spec)
            case events.StacksTaken(order) if current := self._if_current(order.generation):
                self._messages.on_saved(reaction, event.saved_in)
                reaction.send(current.stacks(reaction, event))
            case events.StacksTaken(order):
                reaction.send(Stacks(order.generation, order.number, ()))
            case _:
                assert generation
                generation.on_event(reaction, event)

    def _proceed(self, reaction: Reaction) -> None:
        """Do all that the event, or the passing of time, has made possible."""
        if reaction.now >= self._outage.deadline:
            self._end_outage(reaction)
        self._health.proceed(reaction)
        if self.generation:
            self.generation.proceed(reaction)

        is_busy = (
            self.generation is not None and self.generation.state is not GenerationState.HALTED
        )
        if self._pending and not is_busy:
            order, self._pending = self._pending, None
            self._obey(reaction, order)
        status = self._status()
        self._updates.proceed(reaction, status)
        self._messages.on_status(reaction, status)
        if self._ending and (not is_busy or status.unkillable):
            self._exit(reaction, self._ending, status)

    def _exit(self, reaction: Reaction, ending: Outcome | Error, status: HostStatus) -> None:
        if not self._awaits_disk:
            self._has_exited = True
            if self.is_leaving:
                self._messages.on_leaving(reaction, status)
            reaction.do(effects.Exit(ending))
        elif not self._is_finishing_on_disk:
            self._is_finishing_on_disk = True
            reaction.do(effects.FinishOnDisk(ending))

    def _status(self) -> HostStatus:
        if self._idle:
            status = self._idle
        else:
            assert self.generation
            status = self.generation.status
        return self._health.add_to(replace(status, leaving=self.is_leaving))

    def _if_current(self, number: int) -> Generation | None:
        return self.generation if self.generation and self.generation.number == number else None

    # Orders.

    def _on_order(self, reaction: Reaction, order: Order) -> None:
        self.memory.hear(order)
        match order:
            case Welcome():
                self._on_welcome(reaction, order)
            case StoreTrouble(why):
                self._messages.on_store_trouble(reaction, why)
            case Notice(message, is_report=False):
                reaction.say_of_job(strip_control_characters(message))
            case Recall(names):
                for name in names:
                    reaction.send(Decided(name, self.memory.values.get(name)))
            case Copying() | RestoreOffer():
                reaction.do(effects.ForSnapshots(order))
                if isinstance(order, Copying) and self.generation:
                    is_current = order.generation == self.generation.number
                    self.generation.must_hand_over = order.hand_over and is_current
            case Refusal(message):
                self._end(reaction, HostRefused(message))
            case Outcome():
                self._messages.explain(reaction, order.verdict)
                if order.phase is Phase.SUCCEEDED and self._settings.spec.check_only:
                    reaction.say_of_job(order.message, is_routine=True)
                elif order.phase is Phase.SUCCEEDED and not self.generation:
                    reaction.say(
                        "the job has succeeded, and this host ran no worker", is_routine=True
                    )
                self._end(reaction, order)

            # Workers that are saving need these even after the agent has been told to leave.
            case Halt(number, urgency, stop_at) if current := self._if_current(number):
                current.halt(reaction.now, urgency, stop_at)
            case Inspect(number) if current := self._if_current(number):
                pids = {worker.local_rank: worker.pid for worker in current.workers.alive}
                reaction.do(effects.TakeStacks(order, pids))
            case Inspect():
                reaction.send(Stacks(order.generation, order.number, ()))
            case BarrierResult() if self.generation:
                self.generation.requests.barrier.on_result(reaction, order)
            case Decided() if self.generation:
                self.generation.requests.decided_values.on_answer(reaction, order)

            case Prepare() if self._if_current(order.generation):
                pass  # A repeat, on a new stream.
            case Start() if self._if_current(order.assignment.generation):
                pass
            case Wait() | Prepare() | Start() | Halt() if not self._ending:
                self._pending = order
                if self.generation:
                    self.generation.halt(reaction.now, Urgency.NOW)

    def _obey(self, reaction: Reaction, order: Wait | Prepare | Start | Halt) -> None:
        """Carry out an order that needs this host to have no workers."""
        self._job_has_moved_on = not isinstance(order, Start)
        match order:
            case Wait():
                # Its port may be on its way to a coordinator that is about to plan this generation.
                if not self._rendezvous_of(order.generation):
                    self._close_rendezvous(reaction)
                self._messages.on_wait(reaction, order)
                if order.is_spare:
                    reaction.do(effects.PrepareAsSpare())
            case Prepare() if not self._rendezvous_of(order.generation):
                self._close_rendezvous(reaction)
                reaction.do(effects.OpenRendezvous(order))
            case Prepare():
                # A coordinator that had no plan yet has paid no heed to the port.
                self._updates.assume_known(NO_STATUS)
            case Start():
                self._start(reaction, order)
            case Halt():
                self._close_rendezvous(reaction)
                self._idle = HostStatus(order.generation, Stage.HALTED)

    def _start(self, reaction: Reaction, order: Start) -> None:
        assert self._welcome
        assignment = order.assignment
        if self._rendezvous_of(assignment.generation) != assignment.rendezvous:
            self._close_rendezvous(reaction)
        self._messages.on_start(reaction, order)
        if self.generation:
            self._messages.work_before = self.generation.work
        else:
            self._messages.on_first_start(reaction, self._settings.spec, assignment)
        self.memory.started, host = assignment, self._welcome.host_id
        earlier = self.generation
        self.generation = Generation(self._settings, assignment, host, self.memory.values)
        if earlier:
            self.generation.follow(earlier)
        self._idle = None
        self._updates.assume_known(self._status())
        reaction.do(effects.OpenGeneration(self._welcome, assignment))
        loading = "all hosts are here; loading libraries"
        reaction.do(effects.ShowProgress(loading, is_worth_a_line=False))

    def _rendezvous_of(self, generation: int) -> Rendezvous | None:
        """The rendezvous that this host has open for this generation, if any."""
        return self._idle.rendezvous if self._idle and self._idle.generation == generation else None

    def _close_rendezvous(self, reaction: Reaction) -> None:
        if self._idle and self._idle.rendezvous:
            self._idle = replace(self._idle, rendezvous=None)
            reaction.do(effects.CloseRendezvous())

    # The stream.

    def _on_welcome(self, reaction: Reaction, welcome: Welcome) -> None:
        if not self._welcome:
            self._outage = Outage(self._settings)
        self._welcome = welcome
        self._outage.on_welcome(reaction.now)
        self._updates.assume_known(NO_STATUS)
        if self.generation and not self._idle:
            self.generation.resend(reaction, max(0.0, reaction.now - self._outage.began_at))

    def _end_outage(self, reaction: Reaction) -> None:
        if self._outage.was_mentioned:
            reaction.say("the coordinator is back", is_routine=True)
        self._outage = Outage(self._settings)

    def _on_stream_failed(self, reaction: Reaction, event: events.StreamFailed) -> None:
        if self._ending:
            return
        error, generation = event.error, self.generation
        self._outage.on_error(error, reaction.now)
        status = generation.status if generation and not self._job_has_moved_on else NO_STATUS
        if generation and status.failure:
            generation.halt(reaction.now, Urgency.PATIENT)  # No one else will tell it to.

        if how := self._how_coordinators_agent_went(reaction.now, event):
            alone = _outcome_alone(status, generation)
            self._end(reaction, alone if status.finished else _orphaned(how))
        elif generation and (generation.is_working or generation.is_finishing):
            self._outage.while_working(reaction, error)
        elif status.failure or status.stage is Stage.FINISHED:
            may_restart = bool(status.failure and self._settings.spec.max_restarts)
            if not self._outage.after_working(reaction, error, may_restart):
                self._end(reaction, _outcome_alone(status, generation))
        elif isinstance(error, NotFound) and generation:
            self._end(reaction, Unavailable(str(error)))
        elif isinstance(error, NotFound):
            self.memory = RunMemory()
            reaction.do(effects.ForgetRun())
        elif final_error := self._outage.before_working(reaction, error, event.has_token):
            self._end(reaction, final_error)

    def _how_coordinators_agent_went(self, now: float, event: events.StreamFailed) -> str:
        """For an embedded coordinator, which no other will follow. Empty while it may be back."""
        if not (self._welcome and self._welcome.embedded):
            return ""
        if event.nobody_listens or isinstance(event.error, NotFound):
            return "has gone"
        # Our workers can't make steps without that host's.
        last_step_at = self.generation.last_step_at if self.generation else -NEVER
        timeout = self._settings.spec.join_timeout
        if now >= max(self._outage.began_at, last_step_at) + timeout:
            return f"has been out of contact for {timeout:g} s, which is --join-timeout"
        return ""

    # Ending.

    def _leave(self, reaction: Reaction, signum: Signals) -> None:
        """Pass the signal on, and exit when the workers have. Only a second Ctrl-C hurries that."""
        is_impatient = signum is SIGINT and (self.is_leaving or self._is_finishing_on_disk)
        if is_impatient:
            self._awaits_disk = False
        if self.generation:
            urgency = Urgency.NOW if is_impatient else Urgency.GRACEFUL
            self.generation.leave(reaction.now, urgency, signum)
        if not self._ending:
            self.is_leaving = True
            outcome = Outcome(Phase.STOPPED, exit_code_for_signal(signum), f"got {signum.name}")
            self._ending, self._pending = outcome, None

    def _end(self, reaction: Reaction, ending: Outcome | Error) -> None:
        if not self._ending:
            self._ending, self._pending = ending, None
            if self.generation:
                has_succeeded = isinstance(ending, Outcome) and ending.phase is Phase.SUCCEEDED
                if has_succeeded or isinstance(ending, OutcomeUnknown):
                    self.generation.succeed(reaction)
                self.generation.halt(reaction.now, Urgency.PROMPT)


def _orphaned(how: str) -> Outcome:
    advice = "To survive the loss of any host, use `coordinator serve`."
    return Outcome(
        Phase.FAILED, EXIT_FAILED, f"the agent that ran its coordinator {how}.\n{advice}"
    )


def _outcome_alone(status: HostStatus, generation: Generation | None) -> Outcome | Error:
    """How the job ended for all that this host's workers show, with no coordinator to say."""
    if status.failure:
        return Outcome(Phase.FAILED, status.failure.exit_code, str(status.failure))
    if generation and generation.has_peers:
        return OutcomeUnknown(
            "this host's workers exited with 0, but with no coordinator we can't tell whether the "
            "job succeeded. See the other hosts' output."
        )
    return Outcome(Phase.SUCCEEDED, EXIT_SUCCEEDED, "this host's workers exited with 0")
