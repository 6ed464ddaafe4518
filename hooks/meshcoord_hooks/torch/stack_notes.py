"""Keeps the training thread's stack where the agent can read it, while that is in a collective.

Gloo aborts a rank that is sent more than it expects. faulthandler could tell where that was, but it
can't take SIGABRT without SIGSEGV, which a JVM needs. A call that has ended leaves no note.
"""

from __future__ import annotations

import _thread
import sys

from meshcoord_hooks import step_memory
from meshcoord_hooks.hints import Any

_row: Any = None
# The thread that made the world, or 0 unless that is Gloo's.
_noted_thread = 0
# A backward pass may still wait after a collective inside it has ended.
_of_backward = ""
_is_in_call = False
# Of the latest call, and kept after it for a rank that raises there.
_heading = ""


def begin(row: memoryview | None, thread: int) -> None:
    global _row, _noted_thread
    _row, _noted_thread = row, thread if row is not None else 0


def note(overlaps: bool) -> None:
    """A collective and its wait share one note. An abort may come from a call that it overlaps."""
    global _is_in_call
    if not _is_in_call and _thread.get_ident() == _noted_thread:
        _is_in_call = True
        _set_heading(overlaps)
        step_memory.note_stack(_row, _heading + _stack())


def forget(_: object = None) -> None:
    global _is_in_call
    if _thread.get_ident() == _noted_thread:
        _is_in_call = False
        step_memory.note_stack(_row, _heading + _of_backward)


def begin_backward(overlaps: bool) -> None:
    global _of_backward
    if _thread.get_ident() == _noted_thread:
        _set_heading(overlaps)
        _of_backward = _stack()
        forget()


def end_backward() -> None:
    global _of_backward
    _of_backward = ""
    forget()


def _set_heading(overlaps: bool) -> None:
    global _heading
    _heading = "overlaps\n" if overlaps else ""


def _stack() -> str:
    lines = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        code = frame.f_code
        lines.append(f'File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n')
    return "".join(lines)
