"""What a worker is doing, told from faulthandler's dump of its stack and the kernel's view."""

from __future__ import annotations

import linecache
import re

import psutil

from meshcoord_protocol.failure import Activity, Frame
from meshcoord_protocol.text import one_line

_MOST_FRAMES = 64
_FRAME = re.compile(r'^  File "(.*)", line ([0-9]{1,9}) in (.*)$', re.MULTILINE)
# faulthandler writes only ASCII.
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00(?:0[0-9a-f]|10)[0-9a-f]{4}))")
# Below a warm worker's script.
_OURS = re.compile(r"/meshcoord_agent/template/|^<string>$|^<frozen runpy>$")

_DEBUGGER = re.compile(r"/(pdb|ipdb/__main__|pudb/debugger|pydevd|IPython/terminal/debugger)\.py$")
_WAITING_FILE = re.compile(
    r"/torch/(distributed/(?!checkpoint/filesystem)|nn/parallel/distributed|cuda/(__init__|streams))"
    r"|/torch/autograd/graph\.py|/torch_xla/|/meshcoord/_(agent_link|stepping|runtimes/torch)"
    r"|/jax/(experimental/multihost_utils|_src/(array|api|pjit|dispatch|interpreters/pxla))\.py"
)
# Methods that are written in C++ have no frame of their own.
_WAITING_LINE = re.compile(r"\.(item|tolist|cpu|synchronize|block_until_ready)\(")


def read_frames(dump: str) -> tuple[Frame, ...]:
    """Innermost last. It reads source files, and so may block."""
    found = [(_unescaped(file), int(line), name) for file, line, name in _FRAME.findall(dump)]
    while len(found) > 1 and _OURS.search(found[-1][0]):
        found.pop()
    frames = tuple(
        Frame(one_line(file), line, one_line(_unescaped(name)), one_line(_source(file, line)))
        for file, line, name in reversed(found[:_MOST_FRAMES])
    )
    linecache.clearcache()
    return frames


def classify(frames: tuple[Frame, ...], state: str, wait_channel: str) -> Activity:
    if state == psutil.STATUS_TRACING_STOP or any(_DEBUGGER.search(f.file) for f in frames):
        return Activity.DEBUGGED
    if not frames:
        frozen = state in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
        return Activity.FROZEN if frozen else Activity.UNKNOWN
    if frames[-1].file.endswith("/jax/_src/distributed.py") and frames[-1].function == "shutdown":
        return Activity.EXITED  # JAX holds a rank that has ended until all have.
    if _WAITING_FILE.search(frames[-1].file) or _WAITING_LINE.search(frames[-1].source):
        return Activity.WAITING
    return Activity.BLOCKED if "futex" in wait_channel else Activity.BUSY


def _source(file: str, line: int) -> str:
    try:
        return linecache.getline(file, line)
    except ValueError:  # A name that no file can have.
        return ""


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[match.lastindex or 0], 16)), text)
