"""The IP at which each host of a launch dials its coordinator.

The name by which ssh knows that host may be an alias, which means nothing on the others.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from meshcoord_agent.config.hostnames import ips_of
from meshcoord_agent.network import outside_ips

_DIAL_SECONDS = 3.0


def our_ips(name: str) -> list[str]:
    """This machine's. First come that of its name in the list, and the one that ssh came to."""
    ours = outside_ips()
    likely = (*ips_of(name), *os.environ.get("SSH_CONNECTION", "").split()[2:3])
    return list(dict.fromkeys(ip for ip in (*likely, *ours) if ip in ours))


def choose(ips: Sequence[str], name: str, port: int) -> str:
    """The first of the coordinator's IPs that answers us, or else its name."""

    def answers(ip: str) -> bool:
        with contextlib.suppress(OSError), socket.create_connection((ip, port), _DIAL_SECONDS):
            return True
        return False

    if set(ips) == set(outside_ips()):
        return "127.0.0.1"
    with ThreadPoolExecutor(max(1, len(ips))) as pool:
        # One at a time at first, so that the usual case knocks on no other door.
        if ips and answers(ips[0]):
            return ips[0]
        others = zip(ips[1:], pool.map(answers, ips[1:]), strict=True)
        return next((ip for ip, has_answered in others if has_answered), name)
