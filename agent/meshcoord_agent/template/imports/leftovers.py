"""What an import may leave behind that would harm the running job, or the standby's own turn."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from meshcoord_agent.template import linux
from meshcoord_agent.template.fork_safety import open_accelerator
from meshcoord_agent.template.imports.hidden import namespace_of


def leftover_of(modules: Iterable[str]) -> str | None:
    """Why this process can't be kept, now that it has imported these modules."""
    if device := open_accelerator():
        return f"it opened {device}"
    if (bridge := sys.modules.get("jax._src.xla_bridge")) and bridge.backends_are_initialized():
        return "it starts JAX's backend"
    if _has_children():
        return "it leaves a process running"
    for fd, file in linux.open_files().items():
        if _is_locked(fd):
            return f"it keeps a lock on {file}"
        if file.startswith(linux.MEMORY_FILE):
            return "it keeps a copy of stdout or stderr"
    if holder := next(filter(_keeps_copy_of_environment, modules), None):
        return f"{holder} keeps a copy of all the variables"
    return None


def _is_locked(fd: int) -> bool:
    with contextlib.suppress(OSError):
        return b"\nlock:" in Path(f"/proc/self/fdinfo/{fd}").read_bytes()
    return False


def _has_children() -> bool:
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False


def _keeps_copy_of_environment(module: str) -> bool:
    values = list(namespace_of(sys.modules.get(module)).values())
    return any(type(value) is dict and "MESHCOORD_AGENT" in value for value in values)
