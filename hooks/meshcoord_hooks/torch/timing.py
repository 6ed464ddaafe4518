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
# One step in this many is timed, unless the mean step is this much longer than the median one.
_STRIDE, _UNEVEN = 4, 1.1
# The window of the means, and how often it is looked at.
_MEAN_STEPS, _LOOK_STEPS = 400, 10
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
        # Every step's time on the host's clock, and when the present one began.
        self._durations: list[float] = []
        self._began_at = 0.0
        # The seconds of each step, for as long as none has been left out.
        self._all_samples: list[list[float]] = []
        self._is_uneven = False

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

    def leave_out_step(self) -> None:
        self._marks, self._began_at = [], 0.0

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
            **self._means(),
        }

    def _means(self) -> dict[str, float]:
        steps = list(self._all_samples)
        steps = steps if len(steps) >= _FEWEST_STEPS else []
        return {
            "mean_step": _recurring_mean([sum(step) for step in steps]),
            "mean_own": _recurring_mean([sum(step) - step[WAITING] for step in steps]),
            "mean_loading": _recurring_mean([step[LOADING] for step in steps]),
        }

    def _watch_evenness(self, step: int) -> None:
        now, durations = time.perf_counter(), self._durations
        if self._began_at and step > self._step:
            durations.append((now - self._began_at) / (step - self._step))
        self._began_at = now
        if durations and step // _LOOK_STEPS != self._step // _LOOK_STEPS:
            del durations[:-_MEAN_STEPS]
            median = sorted(durations)[len(durations) // 2]
            self._is_uneven = _recurring_mean(durations) > _UNEVEN * median

    def _begin(self, step: int) -> None:
        self._clock = self._clock or self._choose_clock()
        is_timed = self._is_uneven or step // _STRIDE != self._step // _STRIDE
        now = self._clock() if self._marks or is_timed else False
        if now is None:
            return
        self._watch_evenness(step)
        if self._marks and step > self._step:
            self._unread.append((step, step - self._step, [*self._marks, (now, OTHER)]))
        self._step, self._marks = step, [(now, self.phase)] if is_timed else []
        # Only a new event shows that no graph is being captured, which a query would spoil.
        while now and self._unread and self._unread[0][2][-1][0].query():
            self._add_sample(*self._unread.pop(0))

    def _add_sample(self, step: int, steps: int, marks: Marks) -> None:
        seconds, waits = [0.0] * len(PHASES), sum(phase == WAITING for _, phase in marks)
        for (start, phase), (end, _) in zip(marks, marks[1:]):
            seconds[phase] += start.elapsed_time(end) / 1000 / steps
        recent = [sample for sample in self.samples if 0 < step - sample[0] < _WINDOW_STEPS]
        # A new list, since the monitor's thread may be reading the old one.
        self.samples = [*recent, (step, waits, seconds)]
        follows = self._is_uneven and recent and recent[-1][0] == step - steps
        self._all_samples = [*self._all_samples[1 - _MEAN_STEPS :], seconds] if follows else []


def _recurring_mean(seconds: list[float]) -> float:
    """The longest counts only as long as the next, since one pause is no pattern."""
    ordered = sorted(seconds)
    return (sum(ordered[:-1]) + ordered[-2]) / len(ordered) if len(ordered) > 1 else 0.0
