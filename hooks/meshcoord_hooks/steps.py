"""Counts a script's steps for the agent, from its optimizers or jitted calls.

A step begins whenever one of those runs that has already done so since the last step began. So
several optimizers make one step, and accumulating gradients or skipping an update makes none.
"""

from __future__ import annotations

import os
import sys

from meshcoord_hooks.features import STEPS
from meshcoord_hooks.hints import Callable
from meshcoord_hooks.link import SNAPSHOTS, news
from meshcoord_hooks.step_memory import CALLS, INFERRED, STEP, StepMemory, note_written

_AGENT_SECONDS = 2
# By then, an adapter or the script's own restore() has been called.
_STEPS_BEFORE_ADVICE = 3

_row: memoryview | None = None
# Those that have had their part in the current step.
_stepped: set[object] = set()
_has_started = False
# What to add to the count of step()'s calls, for a script that doesn't number its steps.
restored_offset = 0
# Called as each step is counted.
on_step: Callable[[], None] | None = None


def count(stepper: object) -> None:
    if os.getpid() != news.pid:  # A fork's steps aren't the worker's.
        return
    if stepper in _stepped or not _stepped:
        _stepped.clear()
        if row := map_memory():
            note_written(row)
            row[INFERRED] += 1
            if row[INFERRED] == _STEPS_BEFORE_ADVICE and SNAPSHOTS in os.environ:
                _advise_own_loop()
        if on_step:
            on_step()
    _stepped.add(stepper)


def _advise_own_loop() -> None:
    is_first = os.environ.get("RANK") == os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
    if is_first and "meshcoord._snapshots.snapshots" not in sys.modules:
        print(
            "meshcoord: warning: --snapshots does nothing here, since this loop isn't one of a "
            "Trainer, Lightning or torchtitan that it knows. Add session.restore(state) before the "
            "loop, and session.snapshot(step, state) to it.",
            file=sys.stderr,
        )


def note_start(is_resumed: bool) -> None:
    """Call it as training begins. A script's later trainings rightly begin at their first step."""
    global _has_started
    if not (_has_started or is_resumed):
        news.send(anew=True)
    _has_started = True


def note_restored(step: int) -> None:
    """Have steps that the script doesn't number go on from this one."""
    global restored_offset
    if row := map_memory():
        restored_offset = step - row[CALLS]
        if not row[CALLS]:
            row[STEP] = step - row[INFERRED]


def under_way() -> int:
    """The number of the step after the latest, as the agent would show it."""
    row = map_memory()
    return 1 + row[STEP] + (0 if row[CALLS] else row[INFERRED]) if row else 1


def so_far() -> int:
    """The count of steps. It is 0 until the step memory has been mapped."""
    return 0 if _row is None else _row[INFERRED] or _row[CALLS]


def map_memory() -> memoryview | None:
    """This worker's row of the step memory."""
    global _row
    if _row is None and news.agent and STEPS.is_on:
        with STEPS:
            _row = StepMemory.fetch(news.agent, _AGENT_SECONDS).worker(news.agent[1])
    return _row
