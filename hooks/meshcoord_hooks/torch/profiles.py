"""Profiles a few steps of a torch script, when an operator asks.

torch's profiler belongs to the thread that starts it. So the monitor only leaves a request, which
the main thread takes up at its next step. A process can have one profiler, and the script's own
always comes first.
"""

from __future__ import annotations

import atexit
import gc
import os
import sys
import threading

from meshcoord_hooks import link, steps
from meshcoord_hooks.features import PROFILES, raise_if_from_handler
from meshcoord_hooks.hints import Any, Callable
from meshcoord_hooks.torch import captures
from meshcoord_hooks.torch.phases import timer

_SCRIPT_PROFILES = "the script is using torch's profiler itself"
_SCRIPT_FORKS = "the script has forked, as a DataLoader does when an epoch begins. Try again"


class _Profile:
    def __init__(self, count: int, path: str, tell: Callable[[str], None]) -> None:
        self.steps_left, self.path, self.tell = count, path, tell
        self.profiler: Any = None


_asked: list[_Profile] = []
_running: _Profile | None = None
_has_prepared = False


def ask(count: int, path: str, tell: Callable[[str], None]) -> None:
    """`tell` gets why there is no trace, or nothing once it is at `path`."""
    if "torch" not in sys.modules or link.IS_JAX_JOB in os.environ:
        tell("only torch can be profiled. For JAX, use jax.profiler.start_server()")
    else:
        _asked.append(_Profile(count, path, tell))
        steps.on_step = _on_step


def _on_step() -> None:
    if captures.under_way:  # Starting and stopping wait for the device.
        return
    if _running:
        _running.steps_left -= 1
        if _running.steps_left <= 0:
            _stop()
    elif _asked:
        *replaced, latest = (_asked.pop(0) for _ in range(len(_asked)))
        for each in replaced:
            each.tell("a later request has taken its place")
        _attempt(latest, _start)
    else:
        return
    timer.leave_out_step()  # Or the rank would be named as slow.


def _start(profile: _Profile) -> None:
    global _running
    torch = sys.modules["torch"]
    _prepare(torch)
    if why := _why_not(torch):
        profile.tell(why)
        return
    # Left to itself, it would start a GPU that the script doesn't use.
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, kinds.CUDA] if torch.cuda.is_initialized() else [kinds.CPU]
    profile.profiler = torch.profiler.profile(activities=activities)
    profile.profiler.start()
    _running = profile


def _why_not(torch: Any) -> str:
    if not PROFILES.is_on:
        return "profiling is off"
    if not _is_main_thread():
        # A thread that ends while it is profiled crashes the process.
        return "its steps are made outside of the main thread"
    return _SCRIPT_PROFILES if _script_is_profiling(torch) else ""


def _stop(why: str = "") -> None:
    """With a reason, the trace is dropped."""
    global _running

    def stop(profile: _Profile) -> None:
        profile.profiler.stop()
        if not why:
            profile.profiler.export_chrome_trace(profile.path)
        profile.tell(why)

    if (profile := _running) and _is_main_thread():
        _running = None
        _attempt(profile, stop)


def _attempt(profile: _Profile, work: Callable[[_Profile], None]) -> None:
    try:
        work(profile)
    except Exception as error:
        profile.tell(f"the profiler met {type(error).__name__}: {error}")
        raise_if_from_handler(error)


def _prepare(torch: Any) -> None:
    global _has_prepared
    if not _has_prepared:
        _has_prepared, theirs = True, torch.autograd.profiler
        atexit.register(_stop, "the script has ended before those steps")
        # A child would go on recording for ever.
        os.register_at_fork(before=lambda: _stop(_SCRIPT_FORKS))
        with PROFILES:
            for owner, name in (theirs.profile, "_prepare_trace"), (theirs.emit_nvtx, "__enter__"):
                PROFILES.wrap(owner, name, lambda *_: _stop(_SCRIPT_PROFILES))


def _script_is_profiling(torch: Any) -> bool:
    """One that is warming up holds the profiler too, though torch doesn't yet say so."""
    theirs = torch.autograd.profiler
    made = (vars(each) for each in gc.get_objects() if issubclass(type(each), theirs.profile))
    return theirs._is_profiler_enabled or any(
        each.get("entered") and (each.get("kineto_results") is None or each.get("acc_events"))
        for each in made
    )


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
