"""This machine's IPs, and how Gloo is made to use the right one."""

from __future__ import annotations

import contextlib
import os
import socket
from ipaddress import ip_address
from itertools import islice

import psutil

from meshcoord_hooks.torch.gloo import ADDRESS_VARIABLE
from meshcoord_protocol.address import is_loopback
from meshcoord_protocol.limits import MAX_IPS
from meshcoord_protocol.text import listed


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


def own_ip(name: str) -> str | None:
    """The IP of the interface with this name, or this IP in its usual form, if it is ours."""
    usable = _usable_by_interface()
    if name in usable:
        return min(usable[name], key=lambda ip: ":" in ip)
    with contextlib.suppress(ValueError):
        ip = str(ip_address(name.removeprefix("[").removesuffix("]")))
        return ip if is_loopback(ip) or any(ip in ips for ips in usable.values()) else None
    return None


def described_interfaces() -> str:
    return listed([f"{name} ({ips[0]})" for name, ips in _usable_by_interface().items()])


def _usable_by_interface() -> dict[str, list[str]]:
    """A link-local address of IPv6 means nothing without its interface."""
    return {
        name: usable
        for name, ips in _ips_by_interface().items()
        if (usable := [ip for ip in ips if not (":" in ip and ip_address(ip).is_link_local)])
    }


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
