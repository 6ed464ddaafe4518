"""How this machine would reach an address, found without sending anything."""

from __future__ import annotations

import contextlib
import socket

from meshcoord_protocol.address import Address


def routes_to(address: Address) -> list[tuple[str, str]]:
    """Our IP and theirs, for each of its IPs that we have a route to. It may wait for DNS."""
    found = []
    with contextlib.suppress(OSError):
        for family, kind, *_, where in socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_DGRAM
        ):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(where)
                found.append((probe.getsockname()[0], probe.getpeername()[0]))
    return found
