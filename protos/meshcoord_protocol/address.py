"""HOST:PORT, as people type it and as gRPC wants it."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass
from functools import lru_cache

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_COORDINATORS, MAX_HOSTS, check_range

DEFAULT_PORT = 29400
_ADDRESS = re.compile(r"(?:\[(?P<v6>[\w:.%]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?", re.A)


@dataclass(frozen=True)
class Address:
    host: str
    port: int = DEFAULT_PORT

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> Address:
        match = _ADDRESS.fullmatch(text.strip())
        is_only_a_port = text.strip().isdecimal()
        if match and not is_only_a_port and _labels_fit(host := match["v6"] or match["name"]):
            port = int(match["port"] or default_port)
            if port < 2**16:
                return cls(host, port)
        raise UsageError(
            f"can't read address {text!r}.\n"
            f"Write HOST:PORT, such as node1:{default_port} or [::1]:{default_port}."
        )

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_ADDRESS = Address("127.0.0.1")


def parse_addresses(text: str, default_port: int = DEFAULT_PORT) -> tuple[Address, ...]:
    """A list with commas, each address once."""
    parts = text.split(",")
    check_range("the number of addresses", len(parts), 1, MAX_COORDINATORS)
    return tuple(dict.fromkeys(Address.parse(part, default_port) for part in parts))


@lru_cache(2 * MAX_HOSTS)
def is_loopback(ip: str) -> bool:
    try:
        return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _labels_fit(host: str) -> bool:
    return all(0 < len(label) < 64 for label in host.removesuffix(".").split("."))
