"""HOST:PORT, as people type it and as gRPC wants it."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass

from meshcoord_protocol.errors import UsageError

DEFAULT_PORT = 29400
_ADDRESS = re.compile(r"(?:\[(?P<v6>[\w:.%]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?", re.A)


@dataclass(frozen=True)
class Address:
    host: str
    port: int = DEFAULT_PORT

    @classmethod
    def parse(cls, text: str) -> Address:
        match = _ADDRESS.fullmatch(text.strip())
        if match and _labels_fit(host := match["v6"] or match["name"]):
            port = int(match["port"] or DEFAULT_PORT)
            if port < 2**16:
                return cls(host, port)
        raise UsageError(
            f"can't read address {text!r}.\n"
            f"Write HOST:PORT, such as node1:{DEFAULT_PORT} or [::1]:{DEFAULT_PORT}."
        )

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_ADDRESS = Address("127.0.0.1")


def is_loopback(ip: str) -> bool:
    try:
        return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _labels_fit(host: str) -> bool:
    return all(0 < len(label) < 64 for label in host.removesuffix(".").split("."))
