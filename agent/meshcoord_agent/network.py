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


def reserve_port(address: str) -> socket.socket:
    """Keep a free port from other use. Rank 0 can still listen on it."""
    holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address if is_loopback(address) else "", 0))
    return holder


def listen_for_workers(address: str) -> socket.socket:
    """Listen on a free port. A job on one machine opens none to the outside."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    where = address if is_loopback(address) else ""
    return socket.create_server((where, 0), family=family, backlog=2**16)
