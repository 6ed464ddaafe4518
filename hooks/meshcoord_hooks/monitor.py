"""A thread that tells the agent when this worker stands still, and what its steps take.

It also answers the agent's requests for a sample: the main thread's stack and the flight recorder's
numbers. Unlike a signal, that interrupts no system call of a healthy script.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import gc
import os
import sys
import threading

from meshcoord_hooks import features, link, steps
from meshcoord_hooks.features import COLLECTIVES, MONITOR
from meshcoord_hooks.hints import Any, Callable
from meshcoord_hooks.jax import jitted_calls
from meshcoord_hooks.torch import phases, profiles, waits
from meshcoord_hooks.torch.phases import recorder, timer
from meshcoord_hooks.torch.timing import WAITING
from meshcoord_hooks.traffic import Traffic

# The agent is told once the main thread has been at one instruction for this long.
_STILL_SECONDS = 2
_TICKS_A_SECOND = 4
_MOST_FRAMES = 64
# Bytes that moved within this time may move again. It is that between a deadlock's two samples.
_TRAFFIC_SECONDS = 5
# A workload is looked at every so many steps, and sent if a figure has changed by this share.
_WORKLOAD_STEPS, _WORKLOAD_CHANGE = 10, 0.03
# There, a collection inside sys._current_frames() can deadlock (CPython's gh-106883).
_FRAMES_NEED_GC_OFF = (3, 11) <= sys.version_info < (3, 11, 9)
_EMPTY_RECORD = (
    "NCCL's flight record is empty, so there are only stacks to go by. Unset "
    "TORCH_NCCL_BLOCKING_WAIT and TORCH_FR_BUFFER_SIZE, or use a torch that we have tested"
)

_agent = link.Connection()
_has_started = False


def connect() -> None:
    """It is dialled now, since a socket that appears later is taken for a connection to a peer."""
    _agent.open("monitor")
    start()


def start(_: object = None) -> None:
    """Only a process with torch or JAX gets the thread. It imports nothing itself."""
    global _has_started
    if not _has_started and _agent.is_open() and ("torch" in sys.modules or "jax" in sys.modules):
        from select import poll

        _has_started = True
        # A signal must go to a thread that it wakes for the script's handler.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        with MONITOR:
            _thread.start_new_thread(_Monitor().run, (poll(),))
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


class _Monitor:
    def __init__(self) -> None:
        self._main_thread = threading.main_thread().ident or 0
        # Seconds for which no step or operation has moved, and for which the main thread hasn't
        # either. They count ticks, so time stands still while the process is suspended.
        self._ticks = self._idle = self._still = 0
        self._counts: object = None
        self._counters: object = None
        self._position: object = None
        self._traffic, self._has_traffic_for = Traffic(), 0
        self._world: object = None
        self._has_checked_record = False
        self._workload: dict[str, Any] = {}
        self._workload_step = 0
        self._messages: dict[Any, int] = {}

    def run(self, requests: Any) -> None:
        requests.register(_agent.fd, 1)  # POLLIN
        _agent.send(thread=_thread.get_native_id())
        while _agent.is_open():
            if not requests.poll(1000 / _TICKS_A_SECOND):
                self._ticks += 1
                _persistently(self._tick)
            elif not (request := _agent.receive()):
                return
            elif "profile" in request:
                _profile(request["profile"], request["steps"])
            elif not requests.poll(0):  # Only the latest is still awaited.
                _persistently(self._answer, request)

    def _tick(self) -> None:
        if recorder.world != self._world:
            self._world = recorder.world
            _agent.send(world=self._world)
        self._send_workload()
        if self._counts != _counts():
            self._ticks = 0  # So that seconds are counted from the last movement.
        if self._ticks % _TICKS_A_SECOND == 0:
            self._check_record()
            self._look_for_movement(seconds=1)
            self._watch_traffic()
            if self._still == _STILL_SECONDS:
                _agent.send(still=self._sample())

    def _check_record(self) -> None:
        has_trained = steps.so_far() > 1
        if not self._has_checked_record and (has_trained or phases.communications > 1):
            self._has_checked_record = has_trained
            if recorder.lacks_nccl(has_trained) and recorder.world and recorder.world[1] > 1:
                features.report("following NCCL's collectives", _EMPTY_RECORD)

    def _look_for_movement(self, seconds: int) -> None:
        """The cheapest signs come first, so that a job that runs pays for no others."""
        counts = _counts()
        counters = position = None
        if counts == self._counts:
            frame = _current_frames().get(self._main_thread)
            counters, position = recorder.counters(), frame and (id(frame), frame.f_lasti)
        has_moved = counts != self._counts or self._counters not in (None, counters)
        is_still = not has_moved and self._position in (None, position)
        if self._still >= _STILL_SECONDS and not is_still:
            _agent.send(moved=True)
        self._idle = 0 if has_moved else self._idle + seconds
        self._still = self._still + seconds if is_still else 0
        self._counts, self._counters, self._position = counts, counters, position

    def _watch_traffic(self) -> None:
        if not (self._still and recorder.world):
            self._traffic.forget()
            self._has_traffic_for = 0
        elif self._traffic.has_moved():
            self._has_traffic_for = _TRAFFIC_SECONDS + 1
        else:
            self._has_traffic_for = max(0, self._has_traffic_for - 1)

    def _answer(self, request: dict[str, Any]) -> None:
        self._look_for_movement(seconds=0)
        sample = self._sample()
        others = _current_frames()
        del others[_thread.get_ident()]
        main = script = others.pop(self._main_thread, None)
        # A device's backward pass runs in a thread of C++'s, which stands in for the main one.
        threads = [t for t in threading.enumerate() if type(t).__name__ != "_DummyThread"]
        real = {t.ident for t in threads}
        if main and main.f_code.co_name == "_engine_run_backward" and others.keys() - real:
            main = others.pop(min(others.keys() - real))
        acting = {thread for thread, top in others.items() if waits.can_act(top)}
        is_blocked = is_held = False
        # While operations move, a dump would slow the script and be out of date at once.
        if main and self._idle and recorder.world:
            sample["sequences"] = recorder.sequences(acting)
            if not waits.may_give_up(script, self._still):
                is_blocked = waits.awaits_operation(main)
                is_held = is_blocked or waits.device_awaits_operation()
            if request["save_in"]:
                recorder.save(request["save_in"])
        elif main and not recorder.world:
            is_blocked = is_held = waits.awaits_world(main, os.environ.get("WORLD_SIZE"))
        is_quiet = not (acting or self._has_traffic_for or waits.serves_calls())
        if is_quiet and is_held and recorder.world:
            pythons = {os.getpid(), _thread.get_native_id(), *(t.native_id for t in threads)}
            is_quiet = not waits.compiled_threads_can_act(pythons)
        sample.update(is_quiet=is_quiet, is_held=is_held, is_blocked=is_blocked)
        _agent.send(answers=request["number"], sample=sample)

    def _sample(self) -> dict[str, Any]:
        frame = _current_frames().get(self._main_thread)
        is_in_step = bool(frame and jitted_calls.is_in_step(frame))
        # JAX issues its collectives with the rest, so it doesn't matter how the script waits.
        jax_awaits = jitted_calls.awaits_other_ranks() if self._still else None
        return {
            "frames": _walk(frame),
            "idle": self._idle,
            "still": self._still,
            "is_waiting": timer.phase == WAITING or bool(jax_awaits),
            "works_alone": jax_awaits is False and not recorder.world,
            "device_is_behind": is_in_step or recorder.device_is_behind(),
        }

    def _send_workload(self) -> None:
        if abs((step := steps.so_far()) - self._workload_step) < _WORKLOAD_STEPS:
            return
        self._workload_step = step
        if not (figures := timer.workload()):
            return
        partners = recorder.partners(since=self._messages)
        self._messages = dict(recorder.messages)
        sent, workload = self._workload, {**figures, "partners": partners}
        if any(workload[name] != sent.get(name) for name in ("waits", "partners")) or any(
            abs(figures[name] - sent[name]) > _WORKLOAD_CHANGE * sent[name]
            for name in ("step", "own", "own_quartile", "mean_step", "mean_own")
        ):
            self._workload = workload
            _agent.send(workload=workload)


def _profile(path: str, count: int) -> None:
    profiles.ask(count, path, lambda error: _agent.send(profiled=path, error=error))


def _counts() -> tuple[int, ...]:
    return steps.so_far(), phases.communications, jitted_calls.calls


def _persistently(work: Callable[..., None], *arguments: object) -> None:
    """The script may change what we are reading, such as its groups, but not twice running."""
    try:
        work(*arguments)
    except Exception:
        with COLLECTIVES if recorder.world else MONITOR:
            work(*arguments)


def _current_frames() -> dict[int, Any]:
    pauses_gc = _FRAMES_NEED_GC_OFF and gc.isenabled()
    if pauses_gc:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pauses_gc:
            gc.enable()


def _walk(frame: Any) -> list[tuple[str, int, str]]:
    """Each frame's file, line and function, the innermost first."""
    frames = waits.walk(frame)[:_MOST_FRAMES]
    return [(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name) for each in frames]
