"""How a user's commands find a job on this machine whose coordinator has no known address.

Each of its agents has an abstract Unix socket, which goes with its process, and on which it tells
the same user how to reach the coordinator.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import socket
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from meshcoord_common.rpc.tls import Tls

_ANSWER_SECONDS = 1.0


@dataclass(frozen=True)
class LocalJob:
    job: str
    # Empty until the agent has joined.
    run_id: str
    coordinator: str
    token: str | None
    # Its files: the certificate, the key and the authority.
    tls: tuple[str | None, ...]
    has_ended: bool = False


def tls_files(tls: Tls) -> tuple[str | None, ...]:
    return tuple(os.path.abspath(file) if file else None for file in (tls.cert, tls.key, tls.ca))


@contextlib.contextmanager
def advertising(describe: Callable[[], LocalJob]) -> Iterator[None]:
    def serve() -> None:
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller, contextlib.suppress(Exception):
                    if _is_our_users(caller):
                        caller.sendall(json.dumps(asdict(describe())).encode())

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{_prefix()}{secrets.token_hex(8)}")
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def local_jobs() -> list[LocalJob]:
    """One for each run, however many of its agents are here."""
    found: dict[object, LocalJob] = {}
    with contextlib.suppress(OSError):
        sockets = Path("/proc/net/unix").read_text(errors="replace")
        for name in sorted(set(re.findall(rf"@({_prefix()}[0-9a-f]+)$", sockets, re.MULTILINE))):
            if (local := _ask(name)) and local.run_id:
                found[local.run_id] = local
    return list(found.values())


def _ask(name: str) -> LocalJob | None:
    with (
        contextlib.suppress(OSError, ValueError, TypeError),
        socket.socket(socket.AF_UNIX) as agent,
    ):
        agent.settimeout(_ANSWER_SECONDS)
        agent.connect(f"\0{name}")
        if _is_our_users(agent):
            with agent.makefile("rb") as answer:
                return LocalJob(**json.load(answer))
    return None


def _prefix() -> str:
    """People who share an account, as root in a container, are told apart by their homes."""
    return f"meshcoord-job-{os.getuid()}-{zlib.crc32(os.fsencode(os.path.expanduser('~')))}-"


def _is_our_users(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.getuid())
