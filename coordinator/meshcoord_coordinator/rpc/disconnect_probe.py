"""Who ended a connection: the peer, or we, because it had gone silent.

gRPC shows both as the end of a stream. But the kernel keeps a socket that we closed first for a
while, in FIN_WAIT, and lists it.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import struct
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from types import MappingProxyType
from urllib.parse import unquote

from meshcoord_coordinator.rpc.shared_port import Caller

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_SETTLE_SECONDS = 0.002
# A caller may end its stream and keep its connection.
_CLOSING_SECONDS = 0.25
# As gRPC gives it, once unquoted. An IPv6 address is in brackets, and may have a zone.
_PEER = re.compile(r"ipv[46]:\[?([0-9a-f.:]+)(?:%.*)?\]?:([0-9]+)")

_Endpoint = tuple[IPv4Address | IPv6Address, int]


class DisconnectProbe:
    def __init__(self, port: int, relayed: Mapping[int, Caller] = MappingProxyType({})) -> None:
        """`relayed` has the real callers, if a shared port is in front of the server."""
        self._port = port
        self._relayed = relayed
        self._closed_by_us = re.compile(rf":{port:04X} ([0-9A-F]+):([0-9A-F]{{4}}) 0[45] ")
        self._next_reading: asyncio.Task[set[_Endpoint]] | None = None

    def is_proxied(self, peer: str, address: str, dialled_port: int) -> bool:
        """Whether a stream's ends aren't the address and the port that its agent saw."""
        if dialled_port not in (0, self._port):
            return True
        seen, claimed = self.ip_of(peer), address.partition("%")[0]
        with contextlib.suppress(ValueError):
            return seen != claimed and _endpoint(seen, 0) != _endpoint(claimed, 0)
        return False

    def ip_of(self, peer: str) -> str:
        if not (match := _PEER.fullmatch(unquote(peer))):
            return ""
        caller = self._relayed.get(int(match[2]))
        return caller.ip if caller else match[1]

    async def was_silent(self, peer: str) -> bool:
        """Whether it was we who closed this peer's stream, which has just ended."""
        if not (match := _PEER.fullmatch(unquote(peer))):
            return False
        if caller := self._relayed.get(int(match[2])):
            ended = asyncio.wrap_future(caller.was_dropped)
            await asyncio.wait([ended], timeout=_CLOSING_SECONDS)
            return ended.done() and ended.result()
        # Reading takes milliseconds, so streams that end together share one.
        self._next_reading = self._next_reading or asyncio.create_task(self._read_soon())
        return _endpoint(match[1], int(match[2])) in await asyncio.shield(self._next_reading)

    async def _read_soon(self) -> set[_Endpoint]:
        await asyncio.sleep(_SETTLE_SECONDS)
        self._next_reading = None
        return await asyncio.to_thread(self._read)

    def _read(self) -> set[_Endpoint]:
        found = set()
        for table in _TABLES:
            with contextlib.suppress(OSError):
                for address, port in self._closed_by_us.findall(table.read_text()):
                    found.add(_endpoint(_in_network_order(address), int(port, 16)))
        return found


def _in_network_order(address: str) -> bytes:
    """The bytes of an address that the kernel has printed as 32-bit words of this machine's."""
    words = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]
    return struct.pack(f"={len(words)}I", *words)


def _endpoint(address: str | bytes, port: int) -> _Endpoint:
    ip = ip_address(address)
    # A socket that listens on both families lists IPv4 peers as IPv6 addresses.
    if isinstance(ip, IPv6Address) and ip.ipv4_mapped:
        return ip.ipv4_mapped, port
    return ip, port
