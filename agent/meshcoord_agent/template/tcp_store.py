"""The TCPStore, as a process of its own, so that it outlasts rank 0 and is never late."""

import os
import select
import signal
import sys
from typing import NoReturn


def serve(listener: int, address: str, port: int, expected: bool) -> NoReturn:
    """Serve on a socket that is already listening. Unless it is `expected`, wait for a client."""
    try:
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
