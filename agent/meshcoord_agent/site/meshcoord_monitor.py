"""A thread that tells the agent when this worker stands still, and what its steps take.

It also answers the agent's requests for a sample: the main thread's stack and the flight recorder's
numbers. Unlike a signal, that interrupts no system call of a healthy script. Each message is a line
of JSON, which `workers/monitors.py` reads.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import gc
import os
import sys
import threading

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from meshcoord_agent.site.meshcoord_jax import JittedCalls
    from meshcoord_agent.site.meshcoord_phases import Phases
    from meshcoord_agent.site.meshcoord_recorder import Direction, Recorder
    from meshcoord_agent.site.meshcoord_sigterm import Notifier

# On the socket for stacks, this and the local rank begin a monitor's connection.
GREETING = "monitor "

# The agent is told once the main thread has been at one instruction for this long.
_STILL_SECONDS = 2
_TICKS_A_SECOND = 4
_MOST_FRAMES = 64
# A workload is looked at every so many steps, and sent if a figure has changed by this share.
_WORKLOAD_STEPS, _WORKLOAD_CHANGE = 10, 0.03
# There, a collection inside sys._current_frames() can deadlock (CPython's gh-106883).
_FRAMES_NEED_GC_OFF = (3, 11) <= sys.version_info < (3, 11, 9)


class Monitor:
    def __init__(
        self,
        recorder: "Recorder",
        phases: "Phases",
        jitted: "JittedCalls",
        count_steps: "Callable[[], int]",
    ) -> None:
        self._recorder, self._phases, self._jitted = recorder, phases, jitted
        self._count_steps = count_steps
        self._pid = 0
        self._has_framework = self._has_started = False
        # Seconds for which no step or operation has moved, and for which the main thread hasn't
        # either. They count ticks, so time stands still while the process is suspended.
        self._idle = self._still = 0
        self._counts: object = None
        self._counters: object = None
        self._position: object = None
        self._world: object = None
        self._workload: dict[str, Any] = {}
        self._workload_step = 0
        self._messages: dict[Direction, int] = {}

    def connect(self, agent: "Notifier", local_rank: str) -> None:
        """Watch this process, and none that it forks."""
        self._agent, self._local_rank, self._pid = agent, local_rank, os.getpid()
        self._main_thread = _thread.get_ident()
        self._start_if_ready()

    def on_framework(self) -> None:
        """Only a process with torch or JAX gets the thread. It imports nothing itself."""
        import json
        import select

        self._json, self._poll, self._has_framework = json, select.poll, True
        self._start_if_ready()

    def _start_if_ready(self) -> None:
        if self._has_framework and self._pid == os.getpid() and not self._has_started:
            self._has_started = True
            # A signal must go to a thread that it wakes for the script's handler.
            mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            try:
                _thread.start_new_thread(self._run, ())
            except RuntimeError:
                pass  # Nothing that the script does depends on this.
            finally:
                _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        agent, requests, ticks = self._agent, self._poll(), 0
        agent.send(f"{GREETING}{self._local_rank}\n".encode())
        requests.register(agent.fd, 1)  # POLLIN
        while agent.is_open():
            try:
                if not requests.poll(1000 / _TICKS_A_SECOND):
                    ticks += 1
                    self._send_world()
                    self._send_workload()
                    if ticks % _TICKS_A_SECOND == 0:
                        self._pass_a_second()
                elif request := agent.receive():
                    self._answer(self._json.loads(request.splitlines()[-1]))
                else:
                    return
            except Exception:
                continue  # The script has changed what we were reading, such as its groups.

    def _send(self, **message: object) -> None:
        self._agent.send(self._json.dumps(message).encode() + b"\n")

    def _send_world(self) -> None:
        if (world := self._recorder.world) != self._world:
            self._world = world
            self._send(world=world)

    def _pass_a_second(self) -> None:
        self._look_for_movement(seconds=1)
        if self._still == _STILL_SECONDS:
            self._send(still=self._sample())

    def _look_for_movement(self, seconds: int) -> None:
        """The cheapest signs come first, so that a job that runs pays for no others."""
        counts = self._count_steps(), self._phases.communications, self._jitted.calls
        counters = position = None
        if counts == self._counts:
            frame = _current_frames().get(self._main_thread)
            counters, position = self._recorder.counters(), frame and (id(frame), frame.f_lasti)
        has_moved = counts != self._counts or self._counters not in (None, counters)
        is_still = not has_moved and self._position in (None, position)
        if self._still >= _STILL_SECONDS and not is_still:
            self._send(moved=True)
        self._idle = 0 if has_moved else self._idle + seconds
        self._still = self._still + seconds if is_still else 0
        self._counts, self._counters, self._position = counts, counters, position

    def _answer(self, request: "dict[str, Any]") -> None:
        self._look_for_movement(seconds=0)
        sample = self._sample()
        # While operations move, a dump would slow the script and be out of date at once.
        if self._idle and self._recorder.world:
            threads = self._background_threads()
            sample["sequences"] = self._recorder.sequences(threads)
            sample["may_be_computing"] = self._phases.may_be_computing
            frames = (frame for thread, frame in _current_frames().items() if thread in threads)
            sample["threads_files"] = sorted({f[0] for top in frames for f in _walk(top)})
            if request["save_in"]:
                self._recorder.save(request["save_in"])
        self._send(answers=request["number"], sample=sample)

    def _sample(self) -> "dict[str, Any]":
        frame = _current_frames().get(self._main_thread)
        is_in_step = bool(frame and self._jitted.is_in_step(frame))
        return {
            "frames": _walk(frame),
            "idle": self._idle,
            "still": self._still,
            "is_waiting": self._phases.is_waiting,
            "device_is_behind": is_in_step or self._recorder.device_is_behind(),
        }

    def _background_threads(self) -> "set[int]":
        """The script's other threads. A dummy stands for one of C++'s, such as autograd's."""
        return {
            thread.ident
            for thread in threading.enumerate()
            if thread.ident not in (None, self._main_thread)
            and type(thread).__name__ != "_DummyThread"
        }

    def _send_workload(self) -> None:
        if abs((step := self._count_steps()) - self._workload_step) < _WORKLOAD_STEPS:
            return
        self._workload_step = step
        if not (figures := self._phases.timer.workload()):
            return
        partners = self._recorder.partners(since=self._messages)
        self._messages = dict(self._recorder.messages)
        sent, workload = self._workload, {**figures, "partners": partners}
        if any(workload[name] != sent.get(name) for name in ("waits", "partners")) or any(
            abs(figures[name] - sent[name]) > _WORKLOAD_CHANGE * sent[name]
            for name in ("step", "own", "own_quartile")
        ):
            self._workload = workload
            self._send(workload=workload)


def _current_frames() -> "dict[int, FrameType]":
    pauses_gc = _FRAMES_NEED_GC_OFF and gc.isenabled()
    if pauses_gc:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pauses_gc:
            gc.enable()


def _walk(frame: "FrameType | None") -> "list[tuple[str, int, str]]":
    """Each frame's file, line and function, the innermost first."""
    frames: list[tuple[str, int, str]] = []
    while frame and len(frames) < _MOST_FRAMES:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames
