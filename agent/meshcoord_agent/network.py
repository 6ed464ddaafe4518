"""This host's side of the network: its interfaces, and the socket at which workers meet."""

from __future__ import annotations

import socket

import psutil

from meshcoord_protocol.address import is_loopback


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


def listen_for_workers(address: str) -> socket.socket:
    """Listen on a free port. A job on one machine opens none to the outside."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    where = address if is_loopback(address) else ""
    return socket.create_server((where, 0), family=family, backlog=2**16)
