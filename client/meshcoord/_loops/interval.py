"""When the next snapshot is due."""

from __future__ import annotations

import math

# Of the time in training. The rest of 2% is for the agent's work, and ours at every step.
_SHARE = 0.008
# A step's time may change, so no plan reaches further than this many times the steps just timed.
_FURTHEST = 16


class Interval:
    """Every so many steps or, given 0, as often as the budget allows. It has no clock."""

    def __init__(self, every: int, step: int, now: float) -> None:
        self._every = every
        # The step at which the ranks next compare their `wait`.
        self.next_check = self._after(step)
        self._checked = step, now
        self._not_before = now

    def wait(self, step: int, now: float, later_cost: float = 0.0) -> int:
        """How many more steps this rank needs to make up for its last snapshot.

        `later_cost` is the seconds that this has cost since it was taken.
        """
        (before, then), not_before = self._checked, self._not_before + later_cost / _SHARE
        if self._every or now >= not_before:
            return 0
        steps = max(step - before, 1)
        needed = (not_before - now) * steps / max(now - then, 1e-6)
        return min(math.ceil(needed), _FURTHEST * steps)

    def on_waiting(self, step: int, steps: int, now: float) -> None:
        self.next_check, self._checked = step + steps, (step, now)

    def on_taken(self, step: int, began: float, now: float) -> None:
        self.next_check, self._checked = self._after(step), (step, now)
        self._not_before = now + (now - began) / _SHARE

    def _after(self, step: int) -> int:
        return (step // self._every + 1) * self._every if self._every else step + 1
