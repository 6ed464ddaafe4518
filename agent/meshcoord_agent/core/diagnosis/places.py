"""Where a worker was when it failed, from its traceback or from the stack that it has noted."""

from __future__ import annotations

import re
from dataclasses import replace

from meshcoord_protocol.failure import Frame, is_library_file
from meshcoord_protocol.text import one_line

_FRAME = re.compile(r'File "(.*)", line ([0-9]{1,9}),? in (.*)')
_CALLS = re.compile(r"/torch/(distributed/distributed_c10d|autograd/__init__)\.py$")
# Enough to tell apart the callers of a helper such as `reduce_mean()`.
_MOST_LINES = 8


def in_traceback(traceback: str) -> tuple[Frame, ...]:
    return _telling(_FRAME.findall(traceback.rpartition("Traceback (most recent")[2]))


def in_stack(innermost_first: bytes) -> tuple[Frame, ...]:
    return _telling(_FRAME.findall(innermost_first.decode(errors="replace"))[::-1])


def overlaps(stack: bytes) -> bool:
    """Whether the worker had yet to wait for an earlier, asynchronous call."""
    return stack.startswith(b"overlaps\n")


def _telling(innermost_last: list[tuple[str, str, str]]) -> tuple[Frame, ...]:
    """The user's own last lines. Then, with no line, the collective or the backward pass."""
    frames = [Frame(one_line(f), int(line), one_line(name)) for f, line, name in innermost_last]
    users = [f for f in frames if not is_library_file(f.file) and "/meshcoord_hooks/" not in f.file]
    # A noted stack goes on into whatever has started the script, and a traceback doesn't.
    top = max((at for at, frame in enumerate(users) if frame.function == "<module>"), default=0)
    # One rank may be where torch issues a collective, and another where it waits for it.
    calls = [replace(frame, line=0) for frame in frames if _CALLS.search(frame.file)]
    return (*users[top:][-_MOST_LINES:], *calls[:1])
