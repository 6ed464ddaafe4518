"""What the agent tells its user of the coordinator's orders. Orders repeat; messages don't."""

from __future__ import annotations

from dataclasses import replace

from meshcoord_agent.core.effects import ShowProgress
from meshcoord_agent.core.transition import Transition
from meshcoord_common.reports.verdict_text import explain, explain_timings
from meshcoord_protocol.agent import HostStatus, Stage, Start, Wait
from meshcoord_protocol.failure import Timings, Verdict
from meshcoord_protocol.job import Assignment, JobSpec, Runtime

_STEPS_FROM = {Runtime.JAX: "jitted calls", Runtime.XLA: "optimizers"}


class JobMessages:
    def __init__(self, shares_terminal: bool) -> None:
        self._shares_terminal = shares_terminal
        self._wait_reason = ""
        self._warnings: tuple[str, ...] = ()
        self._explained_generation = -1
        # Where the time of a restart has gone so far, until our workers have started.
        self._restart_timings: Timings | None = None
        self._started_at = 0.0
        self._saved_in = ""

    def explain(self, transition: Transition, verdict: Verdict | None) -> None:
        if verdict and verdict.cause.generation != self._explained_generation:
            self._explained_generation = verdict.cause.generation
            transition.say_of_job(explain(replace(verdict, timings=Timings())))

    def on_wait(self, transition: Transition, order: Wait) -> None:
        self.explain(transition, order.after)
        # A launcher has started all the hosts, and says so itself if one doesn't come.
        is_expected = self._shares_terminal and not (order.generation or order.is_spare)
        if order.reason != self._wait_reason and not is_expected:
            self._wait_reason = order.reason
            transition.do(ShowProgress(order.reason))

    def on_start(self, transition: Transition, order: Start) -> None:
        self.explain(transition, order.after)
        for warning in order.warnings:
            if warning not in self._warnings:
                transition.say_of_job(f"warning: {warning}")
        self._warnings = order.warnings
        tells_times = not (self._shares_terminal and order.assignment.host_rank)
        self._restart_timings = order.after.timings if order.after and tells_times else None
        self._started_at = transition.now

    def on_first_start(self, transition: Transition, spec: JobSpec, ours: Assignment) -> None:
        """Say what we can't see in this job."""
        if spec.runtime in _STEPS_FROM and ours.world_size > 1 and ours.host_rank == 0:
            transition.say_of_job(
                f"steps are counted from {_STEPS_FROM[spec.runtime]}. As {spec.runtime} keeps no "
                "record of collectives, hangs are judged from stacks, and no slow rank is named.",
                is_routine=True,
            )

    def on_saved(self, transition: Transition, folder: str) -> None:
        if folder and folder != self._saved_in:
            self._saved_in = folder
            transition.say(f"this host's stacks and flight recorder dumps are in {folder}")

    def on_status(self, transition: Transition, status: HostStatus) -> None:
        if self._restart_timings and status.stage is Stage.RUNNING:
            starting = transition.now - self._started_at
            timings = replace(self._restart_timings, starting=starting, initializing=None)
            self._restart_timings = None
            transition.say_of_job(f"the restart took {explain_timings(timings)}", is_routine=True)

    def on_leaving(self, transition: Transition, status: HostStatus) -> None:
        """Tell of our own workers' failure, since we won't be there to hear the verdict."""
        failure = status.failure
        if not failure or failure.generation == self._explained_generation:
            return
        if failure.rank is not None and (failure.cut_short or not failure.lost_peer):
            transition.say(f"warning: it did not stop cleanly: {failure}")

    def on_store_trouble(self, transition: Transition, why: str) -> None:
        if why:
            transition.say(f"the coordinator {why}. The workers go on, but nothing new is decided.")
        else:
            transition.say("the coordinator can use its store again")
