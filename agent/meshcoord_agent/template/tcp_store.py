"""The TCPStore, as a process of its own, so that it outlasts rank 0 and is never late."""

import os
import resource
import select
import signal
import sys
from typing import NoReturn


def descriptors_for(ranks: int, axes: int) -> int:
    """About how many it needs. NCCL's split of an axis clones a rank's connection twice."""
    return ranks * (1 + 2 * axes)


def serve(listener: int, address: str, port: int, expected: bool) -> NoReturn:
    """Serve on a socket that is already listening. Unless it is `expected`, wait for a client."""
    try:
        # Every rank has several connections, and the usual soft limit is 1,024.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        if not expected:
            waiting = select.poll()
            waiting.register(listener, select.POLLIN)
            waiting.poll()
        from torch.distributed import TCPStore

        _store = TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
        )
        while True:
            signal.pause()
    except Exception as error:
        print(f"meshrun: the TCPStore failed: {error}", file=sys.stderr)
    os._exit(1)
