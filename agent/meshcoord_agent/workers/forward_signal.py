"""Passing on a signal that is meant to end nothing, and by default would."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import psutil


def forward(signum: int, pid: int) -> bool:
    """Signal the process if it has a handler, or else its children. True if any was signalled."""
    with contextlib.suppress(OSError, psutil.Error):
        process = psutil.Process(pid)
        caught = re.search(r"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(), re.M)
        if caught and int(caught[1], 16) >> (signum - 1) & 1:
            process.send_signal(signum)
            return True
        reached = [child for child in process.children() if forward(signum, child.pid)]
        return bool(reached)
    return False
