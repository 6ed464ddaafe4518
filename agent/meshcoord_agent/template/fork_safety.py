"""Whether this process can be forked, and whether it has touched an accelerator."""

import contextlib
import os
import threading
import warnings
from pathlib import Path

from meshcoord_agent.template import linux

_ACCELERATORS = ("/dev/nvidia", "/dev/kfd", "/dev/dxg", "/dev/accel", "/dev/vfio")


def open_accelerator(pid: int | str = "self") -> str | None:
    files = linux.open_files(pid).values()
    return next((path for path in files if path.startswith(_ACCELERATORS)), None)


def fork_hazard() -> str | None:
    """What has happened here that a forked child can't live with."""
    if device := open_accelerator():
        return f"opened {device}"
    pythons = [each.name for each in threading.enumerate() if each is not threading.main_thread()]
    if names := pythons or _threads_that_ignore_forks():
        return f"started a thread, {min(names)}, that would not survive a fork"
    return None


def _threads_that_ignore_forks() -> list[str]:
    """The threads that are still there after a trial fork.

    A pool that knows about forks, such as OpenBLAS's, winds down as one begins.
    """
    if not (before := _other_threads()):
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX warns of the very thing that we are testing for.
        if (child := os.fork()) == 0:
            os._exit(0)
    os.waitpid(child, 0)
    return [name for thread, name in _other_threads().items() if thread in before]


def _other_threads() -> dict[str, str]:
    """The kernel's name for each, by id."""
    found = {}
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError):
            found[thread] = Path(f"/proc/self/task/{thread}/comm").read_text(errors="replace")
    return {thread: name.strip() for thread, name in found.items()}
