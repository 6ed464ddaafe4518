"""Asking the agent for what training can do without, never waiting for one that has stopped."""

from __future__ import annotations

import contextlib
import selectors
import socket
import time
from collections.abc import Iterator

from meshcoord._agent_link import AgentLink
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.worker import Reply, Request

# By default, the coordinator has noticed the silence by then, and the others retain their parts.
_SILENCE_SECONDS = 10.0
# Finding the memory for a large state takes a while, in which the agent answers other requests.
_LONGEST_SECONDS = 600.0


class Requests:
    def __init__(self, agent: AgentLink) -> None:
        self._agent = agent
        # An empty request. Until it is answered, there is no point in making others.
        self._ping: socket.socket | None = None

    def ask(self, request: Request) -> Reply | None:
        with self.asking(request) as (reply, _):
            return reply

    @contextlib.contextmanager
    def asking(self, request: Request) -> Iterator[tuple[Reply | None, int | None]]:
        """As the link's. Raises Unavailable or OSError."""
        if self._ping and not _any_answers([self._ping], 0):
            raise Unavailable("this host's agent doesn't answer")
        self.close()
        try:
            connection = self._agent.send(request, _SILENCE_SECONDS)
        except TimeoutError:
            self._ping = self._agent.send(None, _SILENCE_SECONDS)
            raise Unavailable("this host's agent doesn't answer") from None
        with connection:
            self._wait_for(connection)
            with self._agent.reply_on(connection) as answer:
                yield answer

    def close(self) -> None:
        if self._ping:
            self._ping.close()
        self._ping = None

    def _wait_for(self, connection: socket.socket) -> None:
        deadline = time.monotonic() + _LONGEST_SECONDS
        while not _any_answers([connection], _SILENCE_SECONDS / 10):
            self._ping = self._agent.send(None, _SILENCE_SECONDS)
            if not _any_answers([connection, self._ping], _SILENCE_SECONDS):
                raise Unavailable("this host's agent doesn't answer")
            self.close()
            if time.monotonic() > deadline:
                raise Unavailable(f"this host's agent took over {_LONGEST_SECONDS:g} s for one")


def _any_answers(connections: list[socket.socket], seconds: float) -> bool:
    with selectors.PollSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(seconds))
