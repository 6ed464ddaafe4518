"""Whether this process can be forked."""

import os
import threading
import warnings

from meshcoord_agent.template import linux

_ACCELERATORS = ("/dev/nvidia", "/dev/kfd", "/dev/dxg", "/dev/accel", "/dev/vfio")


def fork_hazard() -> str | None:
    """What has happened here that a forked child can't live with."""
    for path in linux.open_files().values():
        if path.startswith(_ACCELERATORS):
            return f"opened {path}"
    if threading.active_count() > 1 or _has_threads_that_ignore_forks():
        return "started a thread that would not survive a fork"
    return None


def _has_threads_that_ignore_forks() -> bool:
    """A pool that knows about forks, such as OpenBLAS's, winds down as one begins. So try it."""
    if not (before := _other_threads()):
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX warns of the very thing that we are testing for.
        if (child := os.fork()) == 0:
            os._exit(0)
    os.waitpid(child, 0)
    return bool(before & _other_threads())


def _other_threads() -> set[str]:
    return set(os.listdir("/proc/self/task")) - {str(os.getpid())}
