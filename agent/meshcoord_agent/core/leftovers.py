"""The wait for what a script has left running, where the agent's exit would kill that.

It comes before the host counts as finished. Otherwise the other hosts would exit, and Kubernetes
would take that for the Job's success and end this pod.
"""

from __future__ import annotations

from meshcoord_agent.core.effects import WatchLeftovers
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_agent.core.stop_sequence import SAVE_SECONDS
from meshcoord_protocol.text import listed

_NOTICE_SECONDS = 2.0


class LeftoverWait:
    def __init__(self, shutdown_timeout: float | None) -> None:
        # None until the keeper has told.
        self.names: tuple[str, ...] | None = None
        self._seconds = SAVE_SECONDS if shutdown_timeout is None else shutdown_timeout
        self._notice_at = self._give_up_at = NEVER

    @property
    def deadline(self) -> float:
        return min(self._notice_at, self._give_up_at)

    def begin(self, reaction: Reaction) -> None:
        reaction.do(WatchLeftovers())
        self._notice_at = reaction.now + _NOTICE_SECONDS
        self._give_up_at = reaction.now + self._seconds

    def is_over(self, reaction: Reaction, is_hurried: bool) -> bool:
        if self.names == () or is_hurried:
            return True
        what = f"what the script has left running: {listed(self.names or ['some process'])}"
        if reaction.now >= self._give_up_at:
            reaction.say(
                f"warning: we wait no longer for {what}. It dies with this container or task, "
                "unfinished; --shutdown-timeout would give it longer"
            )
            return True
        if reaction.now >= self._notice_at:
            reaction.say(f"waiting up to {self._seconds:g} s for {what}", is_routine=True)
            self._notice_at = NEVER
        return False
