"""Whether another host can be reached, and why not."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.job import Assignment

_REACH_SECONDS = 5.0
# A name may have several IPs, of which some are dead.
_NEXT_IP_SECONDS = 0.25


class NobodyListens(Unavailable):
    """The machine is there, and nothing has the port."""


async def dial(address: Address, timeout: float) -> tuple[str, str]:
    """The IPs at our end and theirs of a connection that is closed at once."""
    try:
        connecting = asyncio.open_connection(
            address.host, address.port, happy_eyeballs_delay=_NEXT_IP_SECONDS
        )
        _, writer = await asyncio.wait_for(connecting, timeout)
    except (OSError, asyncio.TimeoutError) as error:
        kind = NobodyListens if isinstance(error, ConnectionRefusedError) else Unavailable
        raise kind(_why(error)) from None
    with contextlib.closing(writer):
        return writer.get_extra_info("sockname")[0], writer.get_extra_info("peername")[0]


async def check_reachable(assignment: Assignment) -> None:
    """Workers that can't reach the rendezvous would wait for it in silence, for many minutes."""
    there = assignment.rendezvous
    address, deadline = assignment.master, time.monotonic() + _REACH_SECONDS
    while True:
        try:
            await dial(address, max(1, deadline - time.monotonic()))
            return
        except Unavailable as error:
            if isinstance(error, NobodyListens) and not there.hosted:
                return  # The machine answered. Its rank 0 has yet to listen.
            if time.monotonic() >= deadline:
                raise Unavailable(
                    f"from {assignment.address}, it can't reach host {there.host} at {address}: "
                    f"{error}. Check the routes and firewalls between the two"
                ) from None
        await asyncio.sleep(0.2)


def _why(error: Exception) -> str:
    if not isinstance(error, OSError) or isinstance(error, TimeoutError):
        return "no answer"
    # asyncio rewrites the message of a failed connect; a failed look-up has a negative number.
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or "none of its addresses answers"
