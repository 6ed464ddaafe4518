"""Splits each step's time into a rank's own work and its waits for other ranks.

In synchronous training every rank's step takes as long as the slowest's, so only this split shows
which that is. On a GPU the CPU's times are those of enqueueing, and CUDA events are the clock.
"""

from __future__ import annotations

import time

from meshcoord_hooks.features import SLOW_RANKS
from meshcoord_hooks.hints import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    # Each change of phase in a step: an event, and the phase that began.
    Marks = list[tuple[Any, int]]

PHASES = OTHER, LOADING, BACKWARD, WAITING = range(4)
_WINDOW_STEPS, _FEWEST_STEPS = 60, 30
# One step in this many is timed.
_STRIDE = 4
# Past this, a step is not timed. It may be an evaluation, or never end.
_MOST_MARKS = 10_000


class _HostEvent:
    """What we use of a CUDA event, on the CPU's clock."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: _HostEvent) -> float:
        return 1000 * (end._time - self._time)


def clock_of(torch: Any) -> Callable[[], Any]:
    """What makes events. One on a GPU that the script doesn't use would take that GPU's memory."""
    cuda = torch.cuda
    if not (cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(cuda.current_device())):
        return _HostEvent
    stream = cuda.default_stream()

    def record() -> Any:
        """None on any other stream, which isn't the script's own work, or may capture a graph."""
        is_default = cuda.current_stream(stream.device) == stream
        return stream.record_event(cuda.Event(enable_timing=True)) if is_default else None

    return record


class StepTimer:
    """The training thread's phase. A step ends at the first change after it is counted."""

    def __init__(self, count_steps: Callable[[], int], choose_clock: Callable[[], Any]):
        self.phase = OTHER
        # Of the latest steps: the number, the count of waits, and the seconds in each phase.
        self.samples: list[tuple[int, int, list[float]]] = []
        self._count_steps, self._choose_clock = count_steps, choose_clock
        self._clock: Any = None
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
            elif self._marks and (now := self._clock()) is not None:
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
        self._clock = self._clock or self._choose_clock()
        is_timed = step // _STRIDE != self._step // _STRIDE
        if not (self._marks or is_timed):
            self._step = step
            return
        if (now := self._clock()) is None:
            return
        if self._marks and step > self._step:
            self._unread.append((step, step - self._step, [*self._marks, (now, OTHER)]))
        self._step, self._marks = step, [(now, self.phase)] if is_timed else []
        while self._unread and self._unread[0][2][-1][0].query():
            self._add_sample(*self._unread.pop(0))

    def _add_sample(self, step: int, steps: int, marks: Marks) -> None:
        seconds, waits = [0.0] * len(PHASES), sum(phase == WAITING for _, phase in marks)
        for (start, phase), (end, _) in zip(marks, marks[1:]):
            seconds[phase] += start.elapsed_time(end) / 1000 / steps
        recent = [sample for sample in self.samples if 0 < step - sample[0] < _WINDOW_STEPS]
        # A new list, since the monitor's thread may be reading the old one.
        self.samples = [*recent, (step, waits, seconds)]
