"""The test of life for a stream that passes a proxy, which may answer gRPC's pings itself."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from meshcoord_common.rpc.transport import TOKEN_HEADER
from meshcoord_coordinator.jobs.outbox import Outbox
from meshcoord_protocol.agent import Heartbeat

_AGENTS_HEADERS = (TOKEN_HEADER, "user-agent", "accept-encoding", "grpc-")
# Beats are counted, and not seconds, so that a pause of our own isn't held against a host.
_MOST_UNANSWERED = 2


def has_proxys_headers(headers: Iterable[tuple[str, object]] | None) -> bool:
    """A sidecar may keep both ends' addresses, and show only in what it adds."""
    return any(not name.startswith(_AGENTS_HEADERS) for name, _ in headers or ())


class Heartbeats:
    def __init__(self, outbox: Outbox, seconds: float) -> None:
        # Set once the host has failed to answer.
        self.silent_for: float | None = None
        self._outbox, self._seconds = outbox, seconds
        self._unanswered = 0

    def on_heard(self) -> None:
        self._unanswered = 0

    async def until_silent(self) -> None:
        while self._unanswered < _MOST_UNANSWERED:
            self._unanswered += 1
            self._outbox.put(Heartbeat(self._seconds))
            await asyncio.sleep(self._seconds)
        self.silent_for = self._unanswered * self._seconds
