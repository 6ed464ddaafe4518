"""Whether this agent is one of a scheduler's tasks, or has only inherited a task's variables."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

_SHELLS = ("bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh")
_SIGNS_OF_A_WORKER = ("TORCHELASTIC_RUN_ID", "MESHCOORD_AGENT")


def is_started_alone(variables: Mapping[str, str]) -> bool:
    """Whether a person or a worker has started it, so that the other tasks start no agent."""
    task = variables.get("SLURM_TASK_PID")
    if task == str(os.getpid()):
        return False
    if any(name in variables for name in _SIGNS_OF_A_WORKER):
        return True
    if task and (is_typed := _is_typed_below(task)) is not None:
        return is_typed
    # We can't see the task, as from under tmux. Of a step with a terminal, only one task has it.
    return "SLURM_PTY_PORT" in variables


def _is_typed_below(task: str) -> bool | None:
    """Whether an interactive shell is between us and this process. None if it is no ancestor."""
    import psutil  # Not at the top, where it would hold up the template's start.

    is_typed = False
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            has_script = any(word == "-c" or word[:1] != "-" for word in parent.cmdline()[1:])
            is_typed |= parent.name() in _SHELLS and not has_script and bool(parent.terminal())
            if str(parent.pid) == task:
                return is_typed
    return None
