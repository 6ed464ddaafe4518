"""The ports at which workers and agents meet."""

from __future__ import annotations

import socket

from meshcoord_protocol.address import is_loopback


def reserve_port(address: str, port: int) -> socket.socket:
    """Keep a port from other use. Rank 0 can still listen on it."""
    holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address if is_loopback(address) else "", port))
    return holder


def listen_for_workers(
    address: str, port: int, is_public: bool = False, only: bool = False
) -> socket.socket:
    """On all addresses, or `only` this. A loopback address stands alone, unless it `is_public`."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    where = address if only or (is_loopback(address) and not is_public) else ""
    return socket.create_server((where, port), family=family, backlog=2**16)
