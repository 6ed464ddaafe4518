"""What a worker is doing, told from its stack, its monitor's signs and the kernel's view."""

from __future__ import annotations

import contextlib
import linecache
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import psutil

from meshcoord_agent.workers.disk import unless_disk_fails
from meshcoord_protocol.failure import Activity, Frame
from meshcoord_protocol.text import one_line

_MOST_FRAMES = 64
_FRAME = re.compile(r'^  File "(.*)", line ([0-9]{1,9}) in (.*)$', re.MULTILINE)
# faulthandler writes only ASCII.
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00(?:0[0-9a-f]|10)[0-9a-f]{4}))")
# Below a warm worker's script, and around torch's calls.
_OURS = re.compile(r"/meshcoord_agent/warm/|^<string>$|^<frozen runpy>$")
_WRAPPER = re.compile(r"/meshcoord_hooks/(torch/|jax/|features)")

_DEBUGGER = re.compile(r"/(pdb|ipdb/__main__|pudb/debugger|pydevd|IPython/terminal/debugger)\.py$")
# Here a rank may wait for others with no entry in the flight recorder, as while a group connects.
_WAITS_FOR_RANKS = re.compile(
    r"/torch/(distributed/(?!checkpoint/)|nn/parallel/distributed)"
    r"|/meshcoord/_(agent_link|stepping|runtimes/torch)"
)
# Here it may also be waiting for its own device.
_WAITS_FOR_DEVICE = re.compile(
    r"/torch/(cuda/(__init__|streams)|autograd/graph\.py|_ops\.py)|/torch_xla/"
    r"|/jax/(experimental/multihost_utils|_src/(array|api|pjit|dispatch|interpreters/pxla))\.py"
)
# Methods that are written in C++ have no frame of their own.
_WAITING_LINE = re.compile(r"\.(item|tolist|cpu|synchronize|block_until_ready)\(")
_STANDARD_LIBRARY = re.compile(r"/lib/python3[^/]*/(?!(site|dist)-packages/)")


class Signs(NamedTuple):
    """What a worker's monitor knows of its main thread. The defaults are for one without."""

    # It has been at one instruction for a second or more.
    is_still: bool = True
    # It is inside one of torch's calls that wait for other ranks.
    is_in_wait: bool = False
    device_is_behind: bool = False
    # Whether an operation with other ranks is unfinished; None if there is no record of those.
    has_unfinished: bool | None = None


def kernels_view(pid: int) -> tuple[str, str]:
    """The main thread's state, and the kernel function in which it sleeps."""
    state = channel = ""
    with contextlib.suppress(OSError, psutil.Error):
        state = psutil.Process(pid).status()
        with open(f"/proc/{pid}/wchan") as file:
            channel = file.read()
    return state, channel


def read_frames(dump: str) -> tuple[Frame, ...]:
    """`frames_of`, for faulthandler's dump."""
    found = _FRAME.findall(dump)
    return frames_of(
        [(_unescaped(file), int(line), _unescaped(name)) for file, line, name in found]
    )


def frames_of(innermost_first: Sequence[tuple[str, int, str]]) -> tuple[Frame, ...]:
    """The script's frames, innermost last."""
    found = [frame for frame in innermost_first if not _WRAPPER.search(frame[0])]
    while len(found) > 1 and _OURS.search(found[-1][0]):
        found.pop()
    return tuple(
        Frame(one_line(file), line, one_line(name))
        for file, line, name in reversed(found[:_MOST_FRAMES])
    )


async def with_sources(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """The frames with their lines' text, if that can be read in time."""

    def read() -> tuple[Frame, ...]:
        linecache.clearcache()
        return tuple(replace(f, source=one_line(linecache.getline(f.file, f.line))) for f in frames)

    return await unless_disk_fails(read) or frames


def classify(
    frames: tuple[Frame, ...], state: str, wait_channel: str, signs: Signs | None = None
) -> Activity:
    if state == psutil.STATUS_TRACING_STOP or any(_DEBUGGER.search(f.file) for f in frames):
        return Activity.DEBUGGED
    if not frames:
        frozen = state in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
        return Activity.FROZEN if frozen else Activity.UNKNOWN
    if _has_left(frames):
        return Activity.EXITED

    signs, innermost = signs or Signs(), frames[-1]
    is_running, is_on_lock = state == psutil.STATUS_RUNNING, "futex" in wait_channel
    if is_running and signs.has_unfinished and not (signs.device_is_behind or signs.is_in_wait):
        return Activity.BUSY  # It would sleep if it were waiting for Gloo.
    if signs.is_still and _WAITS_FOR_RANKS.search(innermost.file):
        return Activity.WAITING
    # A device that is behind blocks any call that uses it, such as float(loss). CUDA spins there.
    may_be_in_driver = is_running or (is_on_lock and not _STANDARD_LIBRARY.search(innermost.file))
    is_held_by_device = signs.device_is_behind and may_be_in_driver
    syncs = _WAITS_FOR_DEVICE.search(innermost.file) or _WAITING_LINE.search(innermost.source)
    if signs.is_in_wait or (signs.is_still and (is_held_by_device or syncs)):
        return Activity.BLOCKED if signs.has_unfinished is False else Activity.WAITING
    return Activity.BLOCKED if is_on_lock else Activity.BUSY


def _has_left(frames: tuple[Frame, ...]) -> bool:
    """Whether it has ended its part. JAX and NCCL hold such a rank until all have."""
    for caller, called in pairwise(frames):
        if called.function == "destroy_process_group":
            return "destroy_process_group()" in caller.source
    return (
        frames[-1].file.endswith("/jax/_src/distributed.py") and frames[-1].function == "shutdown"
    )


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[match.lastindex or 0], 16)), text)
