"""The IP at which each host of a launch dials its coordinator.

The name by which ssh knows that host may be an alias, which means nothing on the others.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from meshcoord_agent.config.hostnames import ips_of
from meshcoord_agent.network.interfaces import outside_ips
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Unavailable

_DIAL_SECONDS = 3.0


def our_ips(name: str) -> list[str]:
    """This machine's. First come that of its name in the list, and the one that ssh came to."""
    ours = outside_ips()
    likely = (*ips_of(name), *os.environ.get("SSH_CONNECTION", "").split()[2:3])
    return list(dict.fromkeys(ip for ip in (*likely, *ours) if ip in ours))


def choose(ips: Sequence[str], name: str, port: int) -> str:
    """The first of the coordinator's IPs that answers us, or else its name. Raises Unavailable."""

    def why_not(host: str) -> str:
        try:
            socket.create_connection((host, port), _DIAL_SECONDS).close()
        except OSError as error:
            return error.strerror or "no answer"
        return ""

    if set(ips) == set(outside_ips()):
        return "127.0.0.1"
    first, *others = dict.fromkeys([*ips, name])
    # By itself at first, so that the usual case dials no other address.
    if not (why := why_not(first)):
        return first
    with ThreadPoolExecutor(len(others) + 1) as pool:
        for host, its_why in zip(others, pool.map(why_not, others), strict=True):
            if not its_why:
                return host
    raise Unavailable(
        f"its link to {name} is bad: can't reach the coordinator at {Address(first, port)}: {why}."
    )
