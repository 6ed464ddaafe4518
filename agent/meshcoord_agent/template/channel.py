"""JSON messages, with file descriptors, between the agent and its template or keeper."""

from __future__ import annotations

import contextlib
import json
import socket
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

_MOST_BYTES = 2**18
_MOST_FDS = 3


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(channel: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    """Nothing happens if the other side has gone. That is learnt from `receive`."""
    with contextlib.suppress(ConnectionError):
        socket.send_fds(channel, [json.dumps(message).encode()], fds)


def receive(channel: socket.socket) -> tuple[Message | None, list[int]]:
    """The message is None when the other side has gone."""
    try:
        data, fds, *_ = socket.recv_fds(channel, _MOST_BYTES, _MOST_FDS)
    except ConnectionError:
        return None, []
    return json.loads(data) if data else None, fds


async def next_message(channel: socket.socket, timeout: float | None = None) -> Message | None:
    """`receive`, for the agent. If it is cancelled or times out, no message is lost."""
    import asyncio  # Not at the top, where every template would pay for it.

    loop = asyncio.get_running_loop()
    readable: asyncio.Future[None] = loop.create_future()
    loop.add_reader(
        channel.fileno(), lambda: None if readable.done() else readable.set_result(None)
    )
    try:
        if not (await asyncio.wait([readable], timeout=timeout))[0]:
            raise TimeoutError
    finally:
        loop.remove_reader(channel.fileno())
    return receive(channel)[0]
