"""Lets the agent see this process's stack, even while it is blocked or holds the GIL.

It runs in whichever Python a wrapper starts, so it needs nothing of ours, and imports only modules
that are built in.
"""

import _socket
import faulthandler
import fcntl
import os

# SIGURG. Its default is to be ignored, so asking a process that isn't listening does no harm.
SIGNAL = 23
SOCKET_SUFFIX = "-stacks"
# Out of the way of scripts that count on the low descriptors.
_LOWEST_FD = 200


def address() -> "tuple[str, str]":
    """The agent's socket for our hooks, which is empty if there is no agent, and our local rank."""
    name, _, local_rank = os.environ.get("MESHCOORD_AGENT", "").rpartition(":")
    return name and f"\0{name}{SOCKET_SUFFIX}", local_rank


def dial() -> "int | None":
    """The descriptor of a new connection to the agent, if there is one."""
    name, _ = address()
    if not name:
        return None
    agent = _socket.socket(_socket.AF_UNIX)
    try:
        agent.setblocking(False)
        agent.connect(name)
        agent.setblocking(True)
        return fcntl.fcntl(agent.fileno(), fcntl.F_DUPFD_CLOEXEC, _LOWEST_FD)
    except OSError:
        return None  # Nothing that the script does depends on this.
    finally:
        agent.close()


def offer(fd: int) -> None:
    """Let the agent ask for this process's stack, over a connection from `dial`."""
    # Reading the frames of a thread that is running could crash us. The signalled one is still.
    faulthandler.register(SIGNAL, fd, all_threads=False)
