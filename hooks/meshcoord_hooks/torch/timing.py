"""Splits each step's time into a rank's own work and its waits for other ranks.

In synchronous training every rank's step takes as long as the slowest's, so only this split shows
which that is. On a GPU the CPU's times are those of enqueueing, and CUDA events are the clock.
"""

from __future__ import annotations

import time

from meshcoord_hooks.features import SLOW_RANKS
from meshcoord_hooks.hints import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    # Each change of phase in a step: a reading of the clock, and the phase that began.
    Marks = list[tuple[Any, int]]

PHASES = OTHER, LOADING, BACKWARD, WAITING = range(4)
_WINDOW_STEPS, _FEWEST_STEPS = 60, 30
# One step in this many is timed.
_STRIDE = 4
# Past this, a step is not timed. It may be an evaluation, or never end.
_MOST_MARKS = 10_000


class HostClock:
    def read(self) -> Any:
        """A reading, or None if this isn't where the script's own work is done."""
        return time.perf_counter()

    def has_passed(self, reading: Any) -> bool:
        return True

    def seconds(self, start: Any, end: Any) -> float:
        return float(end - start)


class CudaClock(HostClock):
    """The default stream's clock. It waits for nothing, and no graph is captured on that stream."""

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._stream = cuda, cuda.default_stream()

    def read(self) -> Any:
        if self._cuda.current_stream(self._stream.device) != self._stream:
            return None
        event = self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def has_passed(self, reading: Any) -> bool:
        return bool(reading.query())

    def seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000


def clock_of(torch: Any) -> HostClock:
    """An event on a GPU that the script doesn't use would take that GPU's memory."""
    cuda = torch.cuda
    is_used = cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(cuda.current_device())
    return CudaClock(cuda) if is_used else HostClock()


class StepTimer:
    """The training thread's phase. A step ends at the first change after it is counted."""

    def __init__(self, count_steps: Callable[[], int], choose_clock: Callable[[], HostClock]):
        self.phase = OTHER
        # Of the latest steps: the number, the count of waits, and the seconds in each phase.
        self.samples: list[tuple[int, int, list[float]]] = []
        self._count_steps, self._choose_clock = count_steps, choose_clock
        self._clock: HostClock | None = None
        self._step = 0
        self._marks: Marks = []
        # Steps that the device may not have finished.
        self._unread: list[tuple[int, int, Marks]] = []

    def enter(self, phase: int) -> int:
        """Change the phase, and return the one before."""
        before, self.phase = self.phase, phase
        try:
            if (step := self._count_steps()) != self._step and SLOW_RANKS.is_on:
                self._begin(step)
            elif self._marks and self._clock and (now := self._clock.read()) is not None:
                self._marks.append((now, phase))
                if len(self._marks) > _MOST_MARKS:
                    self._marks = []
        except Exception as error:  # A device's error is for the script's own next call to raise.
            self._marks, self._unread = [], []
            SLOW_RANKS.fail(error)
        return before

    def workload(self) -> dict[str, float] | None:
        """The medians of the latest steps, as stalls.proto names them, once there are enough."""
        samples = self.samples
        if not (samples and SLOW_RANKS.is_on) or samples[-1][0] - samples[0][0] < _FEWEST_STEPS:
            return None
        _, waits, steps = zip(*samples)
        own = sorted(sum(step) - step[WAITING] for step in steps)
        middle = len(samples) // 2
        return {
            "step": sorted(map(sum, steps))[middle],
            "own": own[middle],
            "own_quartile": own[middle // 2],
            "loading": sorted(step[LOADING] for step in steps)[middle],
            "backward": sorted(step[BACKWARD] for step in steps)[middle],
            "waits": sorted(waits)[middle],
        }

    def _begin(self, step: int) -> None:
        clock = self._clock = self._clock or self._choose_clock()
        is_timed = step // _STRIDE != self._step // _STRIDE
        if not (self._marks or is_timed):
            self._step = step
            return
        if (now := clock.read()) is None:
            return
        if self._marks and step > self._step:
            self._unread.append((step, step - self._step, [*self._marks, (now, OTHER)]))
        self._step, self._marks = step, [(now, self.phase)] if is_timed else []
        while self._unread and clock.has_passed(self._unread[0][2][-1][0]):
            self._add_sample(clock, *self._unread.pop(0))

    def _add_sample(self, clock: HostClock, step: int, steps: int, marks: Marks) -> None:
        seconds, waits = [0.0] * len(PHASES), 0
        for (start, phase), (end, _) in zip(marks, marks[1:]):
            seconds[phase] += clock.seconds(start, end) / steps
            if phase == WAITING:
                waits += 1
        recent = [sample for sample in self.samples if 0 < step - sample[0] < _WINDOW_STEPS]
        # A new list, since the monitor's thread may be reading the old one.
        self.samples = [*recent, (step, waits, seconds)]
