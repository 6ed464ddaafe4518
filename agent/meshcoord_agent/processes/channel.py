"""The sockets that carry `messages`, as JSON with file descriptors attached."""

from __future__ import annotations

import contextlib
import json
import socket
from collections.abc import Sequence
from typing import get_args

from meshcoord_agent.processes.messages import Message

_TYPES = {kind.__name__: kind for kind in get_args(Message)}
_MOST_BYTES = 2**18
_MOST_FDS = 2


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(channel: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    """Send a message. If the other side has gone, nothing happens, and `receive` will tell."""
    data = json.dumps([type(message).__name__, *message]).encode()
    with contextlib.suppress(ConnectionError):
        socket.send_fds(channel, [data], fds)


def receive(channel: socket.socket) -> tuple[Message | None, list[int]]:
    """The next message and its descriptors. The message is None if the other side has gone."""
    try:
        data, fds, *_ = socket.recv_fds(channel, _MOST_BYTES, _MOST_FDS)
    except ConnectionError:
        return None, []
    if not data:
        return None, fds
    kind, *fields = json.loads(data)
    return _TYPES[kind](*fields), fds


def discard_until_closed(channel: socket.socket) -> None:
    """Read and drop messages until the channel ends. A process does this before it exits.

    If it left a message unread, the other side would get a reset in place of its last message.
    """
    while receive(channel)[0] is not None:
        pass


async def next_message(channel: socket.socket, timeout: float | None = None) -> Message | None:
    """Await the next message. If this is cancelled or times out, no message is lost."""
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
