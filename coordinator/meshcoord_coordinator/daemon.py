"""The process behind `coordinator serve`."""

from __future__ import annotations

import asyncio
import logging
import resource
import signal

from meshcoord_coordinator.server import serving
from meshcoord_coordinator.stores import open_store
from meshcoord_protocol.address import Address

log = logging.getLogger(__name__)


async def serve(listen: Address, store: str | None, token: str | None, host_timeout: float) -> None:
    """Serve until signalled. Jobs go on without us, and a later coordinator picks them up."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger(__package__).setLevel(logging.INFO)
    # Every host is a connection, and the usual soft limit is 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    signalled = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, signalled.set)
    async with serving(listen, lambda: open_store(store), token, host_timeout) as it:
        log.info("listening on %s, with store %s, in term %d", it.address, it.store, it.term)
        if token is None:
            log.warning("--insecure: anyone who can reach this port controls every job")
        await signalled.wait()
