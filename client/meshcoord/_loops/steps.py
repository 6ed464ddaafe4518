"""What the callbacks share: the steps of one call of `train()` or `fit()`."""

from __future__ import annotations

from meshcoord._agent_link import AgentLink
from meshcoord._identity import find_identity
from meshcoord._session import report_without_groups
from meshcoord._stepping import Stepper


class LoopSteps:
    """With no agent, it does nothing."""

    def __init__(self) -> None:
        self._stepper: Stepper | None = None
        # Whether to save and exit. It turns true at the same step on every rank.
        self.is_stopping = False

    def begin(self) -> None:
        self.end()
        if agent := AgentLink.find():
            identity = find_identity(agent, is_init=False)
            self._stepper = Stepper(agent, identity.world_size)
            report_without_groups(agent, identity)

    def step(self, step: int) -> None:
        if self._stepper:
            self._stepper.promise_to_stop()
            self._stepper.step(step)
            self.is_stopping = self._stepper.should_stop

    def evaluating(self) -> None:
        """Ranks may evaluate different numbers of batches, so those can't count as steps."""
        if self._stepper:
            self._stepper.promise_to_stop()

    def end(self) -> None:
        if self._stepper:
            self._stepper.close()
            self._stepper = None
