"""A worker's connection to the agent that started it."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping

from meshcoord_hooks.link import find_agent
from meshcoord_hooks.step_memory import StepMemory
from meshcoord_protocol import codec
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.worker import (
    Reply,
    Request,
    WorkerReply,
    WorkerRequest,
)


class AgentLink:
    """A worker's way to ask its agent.

    Each request has a connection of its own, so threads, forks and interrupts can't cross.
    """

    def __init__(self, name: str, local_rank: int) -> None:
        self._name = name
        self.local_rank = local_rank

    @classmethod
    def find(cls, environment: Mapping[str, str] = os.environ) -> AgentLink | None:
        """The link to our agent, or None in a process that no agent started."""
        return cls(*agent) if (agent := find_agent(environment)) else None

    def ask(self, request: Request) -> Reply | None:
        with self.asking(request) as (reply, _):
            return reply

    @contextlib.contextmanager
    def asking(self, request: Request) -> Iterator[tuple[Reply | None, int | None]]:
        """The reply, and the descriptor that came with it, which is closed afterwards."""
        with self.send(request) as connection, self.reply_on(connection) as answer:
            yield answer

    def send(self, request: Request | None, timeout: float | None = None) -> socket.socket:
        """The connection on which the reply will come."""
        with contextlib.ExitStack() as on_error, _reaching_agent():
            connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout)  # Even if it is None: the script may have set a default.
            connection.connect("\0" + self._name)
            connection.sendall(codec.frame(WorkerRequest(self.local_rank, request)))
            on_error.pop_all()
        return connection

    @contextlib.contextmanager
    def reply_on(self, connection: socket.socket) -> Iterator[tuple[Reply | None, int | None]]:
        with contextlib.ExitStack() as descriptors:
            with _reaching_agent():
                header, fds, *_ = socket.recv_fds(connection, codec.HEADER_BYTES, 1)
                for fd in fds:
                    descriptors.callback(os.close, fd)
                header += _receive(connection, codec.HEADER_BYTES - len(header))
                reply = _receive(connection, codec.body_length(header))
            yield codec.from_bytes(WorkerReply, reply).body, fds[0] if fds else None

    def step_memory(self) -> StepMemory:
        with _reaching_agent():
            return StepMemory.fetch((self._name, self.local_rank))


@contextlib.contextmanager
def _reaching_agent() -> Iterator[None]:
    try:
        yield
    except ConnectionError as error:
        raise Unavailable(
            f"can't reach this worker's meshrun agent: {error}. It has ended, or a wrapper "
            "has put this process under another user or network namespace."
        ) from None


def _receive(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (more := connection.recv(min(size - len(data), 2**20))):
            raise ConnectionResetError("it closed the connection")
        data += more
    return bytes(data)
