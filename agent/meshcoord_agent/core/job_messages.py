"""What the agent tells its user of the coordinator's orders. Orders repeat; messages don't."""

from __future__ import annotations

from dataclasses import replace

from meshcoord_agent.core.effects import ShowProgress
from meshcoord_agent.core.progress.step_monitor import Work
from meshcoord_agent.core.reaction import Reaction
from meshcoord_common.reports.verdict_text import explain, explain_timings
from meshcoord_protocol.agent import HostStatus, Stage, Start, Wait
from meshcoord_protocol.failure import Timings, Verdict
from meshcoord_protocol.job import Assignment, JobSpec, Runtime
from meshcoord_protocol.text import count, duration

_STEPS_FROM = {Runtime.JAX: "jitted calls", Runtime.XLA: "optimizers"}
_SECONDS_WORTH_TELLING = 10.0


class JobMessages:
    def __init__(self, shares_terminal: bool) -> None:
        # Of this host's generation before the present one.
        self.work_before = Work()
        self._shares_terminal = shares_terminal
        self._wait_reason = ""
        self._warnings: tuple[str, ...] = ()
        self._explained_generation = -1
        # Where the time of a restart has gone so far, until our workers have started.
        self._restart_timings: Timings | None = None
        self._started_at = 0.0
        self._saved_in = ""
        self._features_off: set[str] = set()

    def explain(self, reaction: Reaction, verdict: Verdict | None) -> None:
        if verdict and verdict.cause.generation != self._explained_generation:
            self._explained_generation = verdict.cause.generation
            reaction.say_of_job(explain(replace(verdict, timings=Timings())))

    def on_wait(self, reaction: Reaction, order: Wait) -> None:
        self.explain(reaction, order.after)
        # A launcher has started all the hosts, and says so itself if one doesn't come.
        is_expected = self._shares_terminal and not (order.generation or order.is_spare)
        if order.reason != self._wait_reason and not is_expected:
            self._wait_reason = order.reason
            reaction.do(ShowProgress(order.reason))

    def on_start(self, reaction: Reaction, order: Start) -> None:
        self.explain(reaction, order.after)
        for warning in order.warnings:
            if warning not in self._warnings:
                reaction.say_of_job(f"warning: {warning}")
        self._warnings = order.warnings
        tells_times = not (self._shares_terminal and order.assignment.host_rank)
        self._restart_timings = order.after.timings if order.after and tells_times else None
        self._started_at = reaction.now

    def on_first_start(self, reaction: Reaction, spec: JobSpec, ours: Assignment) -> None:
        """Say what we can't see in this job."""
        if spec.runtime in _STEPS_FROM and ours.world_size > 1 and ours.host_rank == 0:
            reaction.say_of_job(
                f"steps are counted from {_STEPS_FROM[spec.runtime]}. As {spec.runtime} keeps no "
                "record of collectives, hangs are judged from stacks, and no slow rank is named.",
                is_routine=True,
            )

    def on_began_anew(self, reaction: Reaction, spec: JobSpec) -> None:
        lost, self.work_before = self.work_before, Work()
        if lost.seconds < _SECONDS_WORTH_TELLING:
            return
        advice = "Have the script save checkpoints, and resume from them."
        if spec.snapshot_every is None:
            advice += " With Trainer, Lightning or torchtitan, add --snapshots."
        reaction.say_of_job(
            f"warning: training has begun again from its first step, and so has lost "
            f"{count(lost.steps, 'step')} and {duration(lost.seconds)}. {advice}"
        )

    def on_saved(self, reaction: Reaction, folder: str) -> None:
        if folder and folder != self._saved_in:
            self._saved_in = folder
            reaction.say(f"this host's stacks and flight recorder dumps are in {folder}")

    def on_status(self, reaction: Reaction, status: HostStatus) -> None:
        for off in status.features_off:
            if off.feature not in self._features_off:
                self._features_off.add(off.feature)
                reaction.say(f"warning: {off}")
        if self._restart_timings and status.stage is Stage.RUNNING:
            starting = reaction.now - self._started_at
            timings = replace(self._restart_timings, starting=starting, initializing=None)
            self._restart_timings = None
            reaction.say_of_job(f"the restart took {explain_timings(timings)}", is_routine=True)

    def on_leaving(self, reaction: Reaction, status: HostStatus) -> None:
        """Tell of our own workers' failure, since we won't be there to hear the verdict."""
        failure = status.failure
        if not failure or failure.generation == self._explained_generation:
            return
        if failure.rank is not None and (failure.cut_short or not failure.lost_peer):
            reaction.say(f"warning: it did not stop cleanly: {failure}")

    def on_store_trouble(self, reaction: Reaction, why: str) -> None:
        if why:
            reaction.say(f"the coordinator {why}. The workers go on, but nothing new is decided.")
        else:
            reaction.say("the coordinator can use its store again")
