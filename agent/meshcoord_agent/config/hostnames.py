"""Names and their IPs. A pod's name may resolve only some time after the pod has started."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Callable

from meshcoord_protocol.address import Address, is_loopback
from meshcoord_protocol.errors import Unavailable

_RETRY_SECONDS = 0.5


def ips_of(host: str) -> list[str]:
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
        return [str(where[0]) for *_, where in sorted(found, key=lambda entry: entry[0])]
    return []


def wait_for_ips(host: str, flag: str, timeout: float, say: Callable[[str], None]) -> list[str]:
    if ips := ips_of(host):
        return ips
    Address.parse(host)  # There is no point in waiting for what can't be a name.
    say(f"waiting up to {timeout:g} s for the name {host}, in {flag}, to resolve")
    deadline = time.monotonic() + timeout
    while not (ips := ips_of(host)):
        if time.monotonic() >= deadline:
            raise Unavailable(
                f"the name {host}, in {flag}, has not resolved in {timeout:g} s.\n"
                "Check its spelling, or raise --join-timeout."
            )
        time.sleep(_RETRY_SECONDS)
    return ips


def is_localhost(host: str) -> bool:
    """Whether it means another machine on each machine."""
    return host in ("localhost", "0.0.0.0", "::") or is_loopback(host)


def is_our_name(host: str) -> bool:
    ours = socket.gethostname()
    return host in ("localhost", ours, ours.partition(".")[0]) or host.partition(".")[0] == ours


def is_our_ip(ip: str) -> bool:
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe,
    ):
        probe.bind((ip, 0))
        return True
    return False


def is_this_machine(host: str) -> bool:
    return is_our_name(host) or any(map(is_our_ip, ips_of(host)))
