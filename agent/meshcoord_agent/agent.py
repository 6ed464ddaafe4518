"""The agent's life: do what the coordinator says, and say what has come of it."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import time
from dataclasses import replace

from meshcoord_agent.config.drift_fingerprint import traits
from meshcoord_agent.config.options import Options
from meshcoord_agent.connection.leader_lookup import Coordinators
from meshcoord_agent.connection.stream import NO_NEWS, CoordinatorStream
from meshcoord_agent.core.outage import Outage
from meshcoord_agent.devices.health import Health
from meshcoord_agent.network import NobodyListens, listen_for_workers, reserve_port
from meshcoord_agent.output.console import Console
from meshcoord_agent.output.log_files import LogFiles
from meshcoord_agent.preload.find_module import find_module
from meshcoord_agent.workers.generation import Generation, Surroundings
from meshcoord_agent.workers.standby.pool import Standbys
from meshcoord_agent.workers.template_process import TemplateProcess
from meshcoord_common.reports.verdict_text import explain, explain_timings
from meshcoord_common.rpc.credentials import HOW_TO_SHARE
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import (
    BarrierResult,
    Halt,
    HostStatus,
    Inspect,
    Order,
    Prepare,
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
    NotFound,
    Unauthenticated,
    Unavailable,
    UsageError,
    exit_code_for_signal,
)
from meshcoord_protocol.failure import Failure, FailureKind, Timings, Verdict
from meshcoord_protocol.job import (
    Decided,
    Outcome,
    Phase,
    Rendezvous,
    Runtime,
)

_ORPHANED = Outcome(
    Phase.FAILED,
    EXIT_FAILED,
    "the agent that ran its coordinator has gone.\n"
    "To survive the loss of any host, use `coordinator serve`.",
)


class Agent:
    def __init__(
        self,
        options: Options,
        coordinators: Coordinators,
        template: TemplateProcess,
        console: Console,
        logs: LogFiles,
    ) -> None:
        self._options = options
        self._token = coordinators.token
        self._console, self._say = console, console.say
        join = replace(options.join, host=replace(options.join.host, traits=traits(options)))
        self._link = CoordinatorStream(coordinators, join, self)
        self._health = Health(options.inventory, self._publish)
        self._standbys: Standbys | None = None
        if template.script and options.expects_restarts:
            self._standbys = Standbys(options, template, template.script, console.say)
        self._surroundings = Surroundings(
            options,
            template,
            self._standbys,
            console,
            logs,
            self._health,
            self._publish,
            self._link.send,
        )
        self._outage = Outage(options.join.spec.join_timeout, console.say)
        self._orders: asyncio.Queue[Order] = asyncio.Queue()
        self._outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        self._run: Welcome | None = None
        self._generation: Generation | None = None
        # What we have to say of a generation for which we have no workers.
        self._idle: HostStatus | None = NO_NEWS
        self._store: socket.socket | None = None
        self._last_reason = ""
        self._warnings: tuple[str, ...] = ()
        self._last_explained = -1
        # Where the time of the restart has gone so far, and when we began to start the workers.
        self._restarting: tuple[Timings, float] | None = None
        self.leaving = False

    async def run(self) -> Outcome:
        """Raises an Error if we are refused, or can't find the coordinator."""
        loops = (self._link.run(), self._obey_orders(), self._health.watch())
        tasks: list[asyncio.Task[Outcome]] = [asyncio.create_task(loop) for loop in loops]
        try:
            waits: list[asyncio.Future[Outcome]] = [self._outcome, *tasks]
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            return (self._outcome if self._outcome.done() else done.pop()).result()
        finally:
            await self._end_generation(Urgency.GRACEFUL if self.leaving else Urgency.PROMPT)
            if self._standbys:
                await self._standbys.close()
            await self._link.flush(timeout=1)
            for task in tasks:
                task.cancel()

    def leave(self, signum: signal.Signals) -> None:
        """Pass the signal on, and exit when the workers have. Only a second Ctrl-C hurries that."""
        if self._generation:
            impatient = self.leaving and signum is signal.SIGINT
            self._generation.leave(Urgency.NOW if impatient else Urgency.GRACEFUL, signum)
        if not self._outcome.done():
            self.leaving = True
            self._publish()
            self._end(Outcome(Phase.STOPPED, exit_code_for_signal(signum), f"got {signum.name}"))

    def forward(self, signum: signal.Signals) -> None:
        if self._generation:
            self._generation.forward(signum)

    def on_order(self, order: Order) -> None:
        if isinstance(order, Welcome):
            self._on_welcome(order)
        elif isinstance(order, StoreTrouble):
            frozen = f"the coordinator {order.why}. The workers go on, but nothing new is decided."
            self._say(frozen if order.why else "the coordinator can use its store again")
        elif isinstance(order, Refusal):
            raise UsageError(order.message)
        elif isinstance(order, Outcome):
            self._explain(order.verdict)
            self._end(order)
        elif not self._pass_to_generation(order):
            self._orders.put_nowait(order)

    def _pass_to_generation(self, order: Order) -> bool:
        """These wait for nothing, and workers that are saving need them even after we have left."""
        match order, self._generation:
            case Halt(number, urgency, stop_at), Generation() as ours if number == ours.number:
                ours.halt(urgency, stop_at=stop_at)
            case Inspect(number) as asked, Generation() as ours if number == ours.number:
                ours.lookout.inspect(asked)
            case Inspect(number, inquiry), _:
                self._link.send(Stacks(number, inquiry, ()))
            case BarrierResult() as result, Generation() as ours:
                ours.barrier.hear(result)
            case Decided() as decided, Generation() as ours:
                ours.recaller.hear(decided)
            case _:
                return False
        return True

    def on_trouble(self, error: Error) -> None:
        if self._outcome.done():
            return
        if not isinstance(error, Unavailable | Unauthenticated | NotFound):
            raise error
        generation = self._generation
        status = generation and generation.status
        if generation and status and status.failure:
            generation.halt(Urgency.PATIENT)  # No one else will tell it to.
        if self._run and self._run.embedded and isinstance(error, NobodyListens | NotFound):
            self._end(_outcome_alone(status) if status and status.finished else _ORPHANED)
        elif generation and generation.is_working:
            self._outage.while_working(error)
        elif status and (status.failure or status.stage is Stage.FINISHED):
            may_restart = bool(status.failure and self._options.join.spec.max_restarts)
            if not self._outage.after_working(error, may_restart):
                self._end(_outcome_alone(status))
        elif isinstance(error, NotFound):
            if generation:
                raise Unavailable(str(error))
            self._link.forget_run()
        else:
            self._outage.before_working(self._name_token_file(error), has_token=bool(self._token()))

    def _name_token_file(self, error: Error) -> Error:
        file = self._options.token_file
        if isinstance(error, Unauthenticated) and file and not file.exists():
            return Unauthenticated(f"there is no token file {file}.\n{HOW_TO_SHARE}")
        return error

    def _on_welcome(self, run: Welcome) -> None:
        if self._run and self._outage.was_noticed:
            self._say("the coordinator is back", is_routine=True)
        self._run = run
        self._console.log.fields["host"] = run.host_id
        self._outage = Outage(self._options.join.spec.join_timeout, self._say)
        if self._generation and not self._idle:
            self._generation.repeat()
        self._publish()

    async def _obey_orders(self) -> Outcome:
        """One at a time, as some must wait for old workers to die."""
        while True:
            order = await self._orders.get()
            if self._outcome.done():
                continue
            match order:
                case Wait(reason, after, is_spare):
                    await self._end_generation(Urgency.NOW)
                    self._explain(after)
                    if reason != self._last_reason:
                        self._console.progress(reason)
                    self._last_reason = reason
                    if is_spare and self._standbys:
                        self._standbys.wait_as_spare()
                case Prepare(number) if not self._is_current(number):
                    await self._end_generation(Urgency.NOW)  # It may hold the port.
                    self._prepare(order)
                case Start(assignment) if not self._is_current(assignment.generation):
                    await self._end_generation(Urgency.NOW)
                    self._start(order)
                case Halt(number) if not self._pass_to_generation(order):
                    await self._end_generation(Urgency.NOW)
                    self._go_idle(HostStatus(number, Stage.HALTED))

    def _prepare(self, order: Prepare) -> None:
        assert self._run
        number = order.generation
        if self._idle and self._idle.generation == number and self._idle.rendezvous:
            return
        port = self._options.rendezvous_port
        hosted = self._options.join.spec.runtime is not Runtime.JAX and bool(find_module("torch"))
        try:
            store = (listen_for_workers if hosted else reserve_port)(order.address, port)
        except OSError as error:
            why = f"can't listen on {Address(order.address, port)}: {os.strerror(error.errno or 0)}"
            why += ". Choose another --rendezvous-port" if port else ""
            failure = Failure(number, FailureKind.INIT, "", None, why, EXIT_FAILED)
            self._go_idle(HostStatus(number, Stage.IDLE, failure=failure))
            return
        rendezvous = Rendezvous(order.address, store.getsockname()[1], hosted, self._run.host_id)
        self._go_idle(HostStatus(number, Stage.IDLE, rendezvous))
        self._store = store

    def _start(self, order: Start) -> None:
        assert self._run
        if self._outcome.done():
            return
        assignment = order.assignment
        self._explain(order.after)
        self._restarting = (order.after.timings, time.monotonic()) if order.after else None
        for warning in order.warnings:
            if warning not in self._warnings:
                self._say(f"warning: {warning}")
        self._warnings = order.warnings
        self._console.log.fields["generation"] = assignment.generation
        self._console.progress("all hosts are here; loading libraries", is_worth_a_line=False)
        store, self._store, self._idle = self._store, None, None
        self._generation = Generation(self._surroundings, self._run, assignment, store)
        self._generation.task.add_done_callback(self._check_supervisor)

    def _explain(self, verdict: Verdict | None) -> None:
        if verdict and verdict.cause.generation != self._last_explained:
            self._last_explained = verdict.cause.generation
            self._say(explain(replace(verdict, timings=Timings())))

    def _check_supervisor(self, task: asyncio.Task[None]) -> None:
        """A fault of our own must end the agent, not leave the job waiting for it."""
        if not task.cancelled() and (fault := task.exception()) and not self._outcome.done():
            self._outcome.set_exception(fault)

    async def _end_generation(self, urgency: Urgency) -> None:
        if self._generation:
            self._generation.halt(urgency)
            await asyncio.wait([self._generation.task])

    def _is_current(self, generation: int) -> bool:
        return self._generation is not None and self._generation.number == generation

    def _go_idle(self, status: HostStatus) -> None:
        if self._store:
            self._store.close()
        self._store, self._idle = None, status
        self._publish()

    def _publish(self) -> None:
        if status := self._idle or (self._generation and self._generation.status):
            self._link.send(replace(status, leaving=self.leaving, unhealthy=self._health.unhealthy))
            if self._restarting and status.stage is Stage.RUNNING:
                (timings, began), self._restarting = self._restarting, None
                taken = replace(timings, starting=time.monotonic() - began, initializing=None)
                self._say(f"the restart took {explain_timings(taken)}", is_routine=True)

    def _end(self, outcome: Outcome) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)


def _outcome_alone(status: HostStatus) -> Outcome:
    """With no coordinator to say how the job ended, this host's workers are all that we know."""
    if status.failure:
        return Outcome(Phase.FAILED, status.failure.exit_code, str(status.failure))
    return Outcome(Phase.SUCCEEDED, EXIT_SUCCEEDED, "this host's workers exited with 0")
