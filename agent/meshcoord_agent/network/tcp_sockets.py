"""The kernel's figures for every TCP connection of this network namespace, as `ss` gets them."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _ERROR, _DONE, _INFO = 4, 20, 0x301, 2, 3, 2
# ESTABLISHED, and with one direction closed: FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT.
_STATES = sum(1 << state for state in (1, 4, 5, 8))
_HEADER, _REQUEST = struct.Struct("=IHH8x"), struct.Struct("=BBBxI48x")
# Of an inet_diag_msg: both addresses, the bytes yet to be acknowledged, and the inode.
_SOCKET, _ATTRIBUTE = struct.Struct("=8x16s16s20xI4xI"), struct.Struct("=HH")
# Of a tcp_info: the tries to send again, the bytes that the peer has taken, and those received.
_COUNTS = struct.Struct("=2xB117xQQ")
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


class TcpSocket(NamedTuple):
    inode: int
    # IPs, in IPv6's form.
    here: bytes
    there: bytes
    # Bytes that have yet to reach the peer, and all that have moved either way.
    waiting: int
    moved: int
    is_retrying: bool


def tcp_sockets() -> list[TcpSocket]:
    """Raises OSError where the kernel won't say, as in gVisor."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        families = (socket.AF_INET, socket.AF_INET6)
        return [_read(family, each) for family in families for each in _dump(kernel, family)]


def _dump(kernel: socket.socket, family: int) -> Iterator[bytes]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INFO - 1), _STATES)
    kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP_REQUEST) + request)
    while True:
        data, at = kernel.recv(2**16), 0
        while at < len(data):
            length, kind, _ = _HEADER.unpack_from(data, at)
            body, at = data[at + _HEADER.size : at + length], at + length + -length % 4
            if kind not in (_ERROR, _DONE):
                yield body
            elif code := -struct.unpack_from("=i", body)[0]:
                raise OSError(code, os.strerror(code))
            else:
                return


def _read(family: int, message: bytes) -> TcpSocket:
    here, there, waiting, inode = _SOCKET.unpack_from(message)
    if family == socket.AF_INET:
        here, there = _MAPPED_IPV4 + here[:4], _MAPPED_IPV4 + there[:4]
    at, retries, sent, received = _SOCKET.size, 0, 0, 0
    while at < len(message):
        length, kind = _ATTRIBUTE.unpack_from(message, at)
        if kind == _INFO:
            retries, sent, received = _COUNTS.unpack_from(message, at + _ATTRIBUTE.size)
        at += length + -length % 4
    return TcpSocket(inode, here, there, waiting, sent + received, retries > 0)
