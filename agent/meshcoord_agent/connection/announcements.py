"""This agent's --on-event, which it runs when the coordinator says so, or has vanished."""

from __future__ import annotations

import time
from collections.abc import Callable

from meshcoord_agent.core.generation import Generation
from meshcoord_common.event_command import EventCommand
from meshcoord_common.reports.verdict_json import announcement
from meshcoord_protocol.agent import Announce, Deputy, Order
from meshcoord_protocol.errors import EXIT_FAILED, OutcomeUnknown
from meshcoord_protocol.failure import Failure, FailureKind, Verdict
from meshcoord_protocol.job import Outcome, Phase


class Announcements:
    def __init__(self, command: str, job: str, say: Callable[[str], None]) -> None:
        self._command = EventCommand(command, say)
        self._is_given = bool(command)
        self._job = job
        self._has_heard_outcome = False
        self._deputy = Deputy(False)

    def on_order(self, order: Order) -> None:
        match order:
            case Announce(json) if self._is_given:
                self._command.run(json)
            # The place is offered again as other agents exit, when there is nothing left to tell.
            case Deputy() if not self._has_heard_outcome:
                self._deputy = order
            case Outcome():
                self._deputy, self._has_heard_outcome = Deputy(False), True

    def on_end_alone(self, ending: Outcome | OutcomeUnknown, latest: Generation | None) -> None:
        """The job has ended with no word from its coordinator."""
        if not (self._deputy.is_deputy and self._is_given):
            return
        generation, failure = (latest.number, latest.workers.failure) if latest else (0, None)
        host, verdict = self._deputy.coordinators_host, None
        if isinstance(ending, Outcome) and ending.phase is Phase.FAILED:
            if host and (not failure or failure.lost_peer):
                why = "the coordinator, which ran there, can't be reached"
                failure = Failure(generation, FailureKind.HOST_LOST, host, None, why, EXIT_FAILED)
            verdict = Verdict(failure) if failure else None
        events = {"failure": str(verdict)} if verdict else {}
        if isinstance(ending, Outcome):
            events[ending.phase.value] = ending.message
        else:
            events["unknown"] = str(ending)
        for kind, message in events.items():
            event: dict[str, object] = {
                "sequence": None,
                "time": time.time(),
                "generation": generation,
            }
            event |= {"kind": kind, "message": message}
            self._command.run(announcement(self._job, event, verdict))

    async def close(self) -> None:
        await self._command.close()
