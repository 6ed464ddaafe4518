"""The coordinator that an agent runs in its own process when none is named."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable

from meshcoord_agent.options import Options
from meshcoord_coordinator.core.state import StopRequested
from meshcoord_coordinator.server import serving
from meshcoord_coordinator.stores.memory import MemoryStore
from meshcoord_protocol.address import Address
from meshcoord_protocol.credentials import ensure_token, new_token
from meshcoord_protocol.limits import HOST_TIMEOUT


@contextlib.asynccontextmanager
async def embedded_coordinator(
    options: Options, say: Callable[[str], None]
) -> AsyncIterator[tuple[Address, str | None]]:
    """Gives its address and token. For one host it opens no outside port and needs no file."""
    listen = options.listen
    assert listen
    token: str | None = new_token()
    if options.join.spec.nnodes > 1:
        token = None if options.insecure else ensure_token(options.token_file)

    async with serving(listen, MemoryStore, token) as coordinator:
        port = coordinator.address.port
        if options.join.spec.nnodes > 1 and not listen.port:
            here = Address(socket.gethostname(), port)
            say(f"this agent runs the coordinator. Give the other agents --coordinator {here}")
        yield Address("127.0.0.1", port), token

        # The job can't go on without us, and every agent should hear how it ended.
        for run in coordinator.registry.latest_runs():
            run.apply(StopRequested())
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(run.deserted(), options.shutdown_timeout + HOST_TIMEOUT)
