"""The TCPStore, as a process of its own, so that it outlasts rank 0 and is never late."""

import importlib
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Mapping
from typing import NoReturn

from meshcoord_agent.processes import channel, linux, messages

_BOOT = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import main; main()"


def descriptors_for(ranks: int, axes: int) -> int:
    """About how many it needs. NCCL's split of an axis clones a rank's connection twice."""
    return ranks * (1 + 2 * axes)


def is_loaded() -> bool:
    return hasattr(sys.modules.get("torch.distributed"), "TCPStore")


def start(
    request: messages.StartStore | messages.StartStoreAhead, fd: int, environment: Mapping[str, str]
) -> NoReturn:
    """In a fork of the template. Without torch, that is in the middle of other imports."""
    if isinstance(request, messages.StartStore):
        if is_loaded():
            _serve(request, fd)
        ours, theirs = channel.pair()
        channel.send(ours, request, [fd])
        os.close(fd)
        fd = theirs.detach()
    os.set_inheritable(fd, True)
    os.execve(sys.executable, [sys.executable, "-c", _BOOT, str(fd)], environment)


def main() -> None:
    """The argument is the channel on which the order comes, now or at the next restart."""
    with socket.socket(fileno=int(sys.argv[1])) as keeper:
        if not select.select([keeper], [], [], 0)[0]:
            linux.set_title(["meshcoord next TCPStore"])
            importlib.import_module("torch.distributed")
        request, fds = channel.receive(keeper)
    if isinstance(request, messages.StartStore):
        _serve(request, fds[0])


def _serve(request: messages.StartStore, listener: int) -> NoReturn:
    """Serve on a socket that is already listening. Unless it is expected, wait for a client."""
    linux.set_title(["meshcoord TCPStore"])
    try:
        # Every rank has several connections, and the usual soft limit is 1,024.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        if not request.is_expected:
            waiting = select.poll()
            waiting.register(listener, select.POLLIN)
            waiting.poll()
        from torch.distributed import TCPStore

        _store = TCPStore(
            request.address,
            request.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener,
        )
        while True:
            signal.pause()
    except Exception as error:
        print(f"meshrun: the TCPStore failed: {error}", file=sys.stderr)
    os._exit(1)
