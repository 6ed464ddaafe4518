"""Getting one generation's workers to exit: at one step, by a signal, or not waiting at all."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterable

from meshcoord_agent.core.exit_diagnosis import Diagnosis
from meshcoord_agent.workers.group import Crew
from meshcoord_agent.workers.step_counters import Steps
from meshcoord_common.condition import Condition
from meshcoord_protocol import step_memory
from meshcoord_protocol.agent import Urgency
from meshcoord_protocol.errors import EXIT_FAILED
from meshcoord_protocol.failure import FailureKind

# What workers get without a --shutdown-timeout, before and after they have seen should_stop.
EXIT_SECONDS, SAVE_SECONDS = 30.0, 900.0
# For the rank that caused a failure to finish unwinding, when only its victims have been seen.
_PATIENT_SECONDS = 5.0
# From SIGTERM to SIGKILL, once a peer has failed.
_PROMPT_SECONDS = 0.5
# For the coordinator to name the step. It may first have to lose a host, or be replaced itself.
_HOLD_SECONDS = 20.0
# The same, where none of our workers has made a step yet.
_IDLE_HOLD_SECONDS = 2.0
_NOTICE_SECONDS = 2.0

Signal = Callable[[int, list[int]], None]


class Stopper:
    def __init__(
        self,
        crew: Crew,
        steps: Steps,
        state: Condition,
        timeout: float | None,
        is_only_host: bool,
        say: Callable[[str], None],
        on_change: Callable[[], None],
    ) -> None:
        self.urgency: Urgency | None = None
        self.held_at: int | None = None
        # No process is left in any worker's group.
        self.is_quiet = False
        self._crew = crew
        self._steps = steps
        self._state = state
        self._timeout = timeout
        self._is_only_host = is_only_host
        self._say = say
        self._on_change = on_change
        self.began_gracefully = False
        self._hurried_at: float | None = None
        self._signum = signal.SIGTERM
        self._stop_at: int | None = None

    def ask(self, urgency: Urgency, signum: signal.Signals, stop_at: int | None) -> None:
        if self.urgency is None:
            self._signum, self.began_gracefully = signum, urgency is Urgency.GRACEFUL
        if urgency is not Urgency.GRACEFUL:
            self._hurried_at = self._hurried_at or time.monotonic()
        self.urgency = max(urgency, self.urgency or urgency)
        self._stop_at = self._stop_at if stop_at is None else stop_at
        self._state.changed()

    async def run(self, send: Signal) -> None:
        """When this returns, whatever is left is to be killed."""
        crew = self._crew
        if self.began_gracefully:
            await self._ask_nicely(send)
            return await self._wait_for_saving()
        await self._state.until(
            lambda: self.urgency is not Urgency.PATIENT or not crew.living, _PATIENT_SECONDS
        )
        if self.urgency is not Urgency.NOW and crew.workers:
            self._signal(send, crew.workers)
            await self._state.until(self._is_over, _PROMPT_SECONDS)
        return None

    async def _ask_nicely(self, send: Signal) -> None:
        crew, steps = self._crew, self._steps
        by_step = self._signum is signal.SIGTERM
        # Only a worker with a session can be about to make its first step.
        self._signal(send, (w for w in crew.living if not (by_step and crew.workers[w].report)))
        self.held_at = held_at = await steps.hold()
        self._on_change()
        if not by_step:
            # Their peers would wait in vain to stop at one step with them.
            if held_at and not self._is_only_host:
                why = f"its agent got {self._signum.name}"
                crew.fail(None, Diagnosis(FailureKind.HOST_LOST, why, EXIT_FAILED))
            return steps.release(0)

        if not self._is_only_host:
            await self._state.until(
                lambda: self._stop_at is not None or self._is_over(),
                _HOLD_SECONDS if held_at else _IDLE_HOLD_SECONDS,
            )
            if held_at and self._stop_at is None and not self._is_over():
                self._say("the coordinator has named no step; ours may differ from other hosts'")
        stop_at = (held_at and held_at + 1) if self._stop_at is None else self._stop_at
        if not stop_at:
            self._signal(send, crew.workers)
        return steps.release(stop_at)

    async def _wait_for_saving(self) -> None:
        began = time.monotonic()
        if not await self._state.until(self._is_over, min(self._allowed(), _NOTICE_SECONDS)):
            self._say(f"waiting up to {self._allowed():g} s for the workers to exit")
        while not self._is_over():
            deadline = began + self._allowed()
            if self._hurried_at and not (self._crew.signalled or self._have_seen_stop()):
                # A peer has failed, so they are unlikely to reach the step.
                deadline = min(deadline, self._hurried_at + _PATIENT_SECONDS)
            if (left := deadline - time.monotonic()) <= 0:
                return self._say(f"killing the workers; {self._how_to_get_longer()}")
            await self._state.until(self._is_over, min(left, 1))
        return None

    def _allowed(self) -> float:
        if self._timeout is not None:
            return self._timeout
        if self._have_seen_stop():
            return SAVE_SECONDS
        # The step at which to stop may be two steps away.
        return EXIT_SECONDS + round(2 * self._steps.longest_gap)

    def _how_to_get_longer(self) -> str:
        if self._crew.signalled or self._have_seen_stop():
            return "--shutdown-timeout would give them longer"
        if self._hurried_at:
            return "a peer has failed, so they can't stop at one step"
        return "they call session.step(), but have not seen session.should_stop in time"

    def _have_seen_stop(self) -> bool:
        return any(self._steps.has(w, step_memory.SAW_STOP) for w in self._crew.workers)

    def _is_over(self) -> bool:
        # A wrapper that we signalled may have died and left the script still saving.
        gone = self.is_quiet or not (self._crew.living or self._crew.signalled)
        return gone or self.urgency is Urgency.NOW

    def _signal(self, send: Signal, local_ranks: Iterable[int]) -> None:
        crew, steps = self._crew, self._steps
        for local_rank in set(local_ranks) - crew.signalled:
            if steps.has(local_rank, step_memory.LEAVING) and self.began_gracefully:
                continue
            crew.signalled.add(local_rank)
            # step() made it survive SIGTERM. Without that, it would have died at once.
            shielded = self._signum is signal.SIGTERM and steps.has(
                local_rank, step_memory.STEPPING
            )
            kill = shielded and not steps.has(local_rank, step_memory.HANDLES_SIGTERM)
            send(signal.SIGKILL if kill else self._signum, [crew.workers[local_rank].pid])
