"""Whether this agent is a scheduler's task, or has only inherited a task's variables."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from meshcoord_agent.config import pod

_SHELLS = ("bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh")


def is_inside_worker(variables: Mapping[str, str]) -> bool:
    """A worker's own `srun meshrun` doesn't count."""
    is_task = variables.get("SLURM_TASK_PID") == str(os.getpid())
    is_torchruns = {"TORCHELASTIC_RUN_ID", "LOCAL_RANK"} <= variables.keys()
    return not is_task and (is_torchruns or "MESHCOORD_AGENT" in variables)


def is_typed_in_step(variables: Mapping[str, str]) -> bool:
    """Whether a person has started it in a Slurm task's shell, so that no other task does."""
    if not (task := variables.get("SLURM_TASK_PID")):
        return "SLURM_PTY_PORT" in variables
    if task == str(os.getpid()):
        return False
    if (is_typed := _is_typed_below(task)) is not None:
        return is_typed
    # The task is out of sight, as from tmux or a container. A step that was started from such a
    # shell has its variables too, but not its terminal.
    return "SLURM_PTY_PORT" in variables and any(map(os.isatty, range(3)))


def ends_its_container(variables: Mapping[str, str]) -> bool:
    """Whether our exit ends a container or a Slurm task, and so kills all that is left in it."""
    first = variables.get("SLURM_TASK_PID") or ("1" if pod.is_in_pod(variables) else "")
    if pod.is_in_job(variables) or str(os.getpid()) in ("1", first):
        return True
    return bool(first) and _is_typed_below(first) is False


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
