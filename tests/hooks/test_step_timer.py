"""The step timer on a stand-in for CUDA, whose device runs behind the CPU."""

from types import SimpleNamespace

import pytest

from meshcoord_hooks import features
from meshcoord_hooks.torch import timing
from meshcoord_hooks.torch.timing import BACKWARD, LOADING, OTHER, WAITING, StepTimer

NO_MEANS = {"mean_step": 0, "mean_own": 0, "mean_loading": 0}


@pytest.fixture(autouse=True)
def host_clock(monkeypatch):
    monkeypatch.setattr(timing, "time", SimpleNamespace())


class Cuda:
    def __init__(self):
        self.enqueued = self.reached = self.steps = self.events = 0
        self.stream = self._default = SimpleNamespace(device=0, record_event=lambda event: event)
        torch = SimpleNamespace(
            cuda=self, _C=SimpleNamespace(_cuda_hasPrimaryContext=lambda _: True)
        )
        timing.time.perf_counter = lambda: 1 + self.enqueued / 1000
        self.timer = StepTimer(lambda: self.steps, lambda: timing.clock_of(torch))

    def is_initialized(self):
        return True

    def current_device(self):
        return 0

    def default_stream(self):
        return self._default

    def current_stream(self, device):
        return self.stream

    def Event(self, enable_timing):
        at, self.events = self.enqueued, self.events + 1

        def elapsed_time(end):
            assert end.query(), "CUDA would raise"
            return end.at - at

        return SimpleNamespace(
            at=at,
            query=lambda: at <= self.reached,
            elapsed_time=elapsed_time,
        )

    def train(self, steps, stall=lambda step: 0):
        for _ in range(steps):
            self.reached = self.enqueued - 150
            if milliseconds := stall(self.steps):
                self.timer.enter(LOADING)
                self.enqueued += milliseconds
            for phase, milliseconds in ((BACKWARD, 50), (WAITING, 20), (OTHER, 30)):
                self.timer.enter(phase)
                self.enqueued += milliseconds
            self.steps += 1


def test_steps_are_timed_by_the_device_and_only_once_it_has_made_them():
    cuda = Cuda()
    cuda.train(30)
    assert cuda.timer.workload() is None
    cuda.train(20)
    expected = {"step": 0.1, "own": 0.08, "own_quartile": 0.08, "loading": 0, "backward": 0.05}
    assert cuda.timer.workload() == pytest.approx(expected | {"waits": 1} | NO_MEANS)
    assert cuda.events <= 50


@pytest.mark.parametrize(("period", "phase"), [(4, 0), (4, 1), (4, 2), (4, 3), (7, 0), (100, 9)])
def test_a_stall_in_any_pattern_shows_in_the_means(period, phase):
    cuda = Cuda()
    cuda.train(600, lambda step: 25 * period * (step % period == phase))
    means = {name: cuda.timer.workload()[name] for name in NO_MEANS}
    expected = {"mean_step": 0.125, "mean_own": 0.105, "mean_loading": 0.025}
    assert means == pytest.approx(expected, abs=0.003)


def test_one_long_pause_is_no_pattern():
    cuda = Cuda()
    cuda.train(200, lambda step: 60_000 * (step == 100))
    assert cuda.timer.workload()["mean_own"] == 0


def test_no_event_is_made_on_another_stream_where_a_graph_may_be_captured():
    cuda = Cuda()
    cuda.stream = SimpleNamespace(device=0, is_capturing=True)
    cuda.train(50)
    assert cuda.events == 0


def test_a_devices_error_is_left_for_the_script_to_meet(monkeypatch):
    monkeypatch.setattr(features, "off", {})
    monkeypatch.setattr(timing, "SLOW_RANKS", features.Feature("timing"))
    cuda = Cuda()
    cuda.Event = lambda **_: 1 / 0
    cuda.train(50)
    assert (cuda.timer.workload(), cuda.timer.phase) == (None, OTHER)
    assert features.off == {"timing": "it met ZeroDivisionError: division by zero"}
