"""This host's side of the network: its interfaces, and the socket at which workers meet."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from ipaddress import ip_address
from itertools import islice

import psutil

from meshcoord_agent.site.meshcoord_gloo import ADDRESS_VARIABLE
from meshcoord_protocol.address import Address, is_loopback
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.job import Assignment
from meshcoord_protocol.limits import MAX_IPS

_REACH_SECONDS = 5.0


class NobodyListens(Unavailable):
    """The machine is there, and nothing has the port."""


def outside_ips() -> tuple[str, ...]:
    """Those of this machine's IPs at which another could reach it."""
    ips = (ip for of_interface in _ips_by_interface().values() for ip in of_interface)
    usable = (ip for ip in ips if not is_loopback(ip) and not ip_address(ip).is_link_local)
    return tuple(islice(usable, MAX_IPS))


def ip_of_hostname() -> str | None:
    """The outside IP that this machine's name resolves to, if any. It may wait for DNS."""
    with contextlib.suppress(OSError, UnicodeError):
        named = (where[0] for *_, where in socket.getaddrinfo(socket.gethostname(), None))
        return next((str(ip) for ip in named if ip in outside_ips()), None)
    return None


def gloo_variables(address: str) -> dict[str, str]:
    """What makes Gloo use this IP. By itself it takes the hostname's, which is often 127.0.1.1."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return {}
    for interface, ips in _ips_by_interface().items():
        if address in ips:
            # Given an interface, it takes that one's first IP. For another, it needs our hook.
            first = next(ip for ip in ips if (":" in ip) == (":" in address))
            is_enough = address == first or is_loopback(address)
            return {"GLOO_SOCKET_IFNAME": interface} if is_enough else {ADDRESS_VARIABLE: address}
    return {}


def _ips_by_interface() -> dict[str, list[str]]:
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: [entry.address.partition("%")[0] for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }


def reserve_port(address: str, port: int) -> socket.socket:
    """Keep a port from other use. Rank 0 can still listen on it."""
    holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((address if is_loopback(address) else "", port))
    return holder


def listen_for_workers(address: str, port: int, is_public: bool = False) -> socket.socket:
    """A job on one machine opens none to the outside, unless it `is_public`."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    where = address if is_loopback(address) and not is_public else ""
    return socket.create_server((where, port), family=family, backlog=2**16)


async def dial(address: Address, timeout: float) -> tuple[str, str]:
    """The IPs at our end and theirs of a connection that is closed at once."""
    try:
        connecting = asyncio.open_connection(address.host, address.port)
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
