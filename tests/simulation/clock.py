"""Simulated time: a queue of things to do, and when."""

import heapq
import itertools
from math import inf


class Clock:
    def __init__(self, random=None):
        """With no `random`, everything takes its usual time, so that a story reads the same."""
        self.now = 0.0
        self.random = random
        self._queue = []
        self._order = itertools.count()

    def duration(self, usual):
        """How long something takes this time. Now and then it is far longer than usual."""
        if not self.random:
            return usual
        is_slow = self.random.random() < 0.03
        return usual * self.random.uniform(0.2, 2) * (30 if is_slow else 1)

    def at(self, moment, action, *arguments):
        heapq.heappush(self._queue, (moment, next(self._order), action, arguments))

    def after(self, usual, action, *arguments):
        self.at(self.now + self.duration(usual), action, *arguments)

    def run(self, seconds, until=lambda: False, most_actions=inf):
        """Let time pass. Returns whether the condition came true."""
        end, actions = self.now + seconds, 0
        while not until():
            if actions >= most_actions:
                return False
            if not self._queue or self._queue[0][0] > end:
                self.now = end
                return False
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
            actions += 1
        return True


class Timer:
    """Calls `action` at the deadline that it was last given."""

    def __init__(self, clock, action):
        self._clock, self._action, self._deadline = clock, action, inf

    def set(self, deadline):
        if deadline != self._deadline:
            self._deadline = deadline
            if deadline != inf:
                self._clock.at(max(deadline, self._clock.now), self._fire, deadline)

    def _fire(self, deadline):
        if deadline == self._deadline:
            self._deadline = inf
            self._action()
