"""A limit on the share of the coordinator's time that any one connection can take."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator

_SHARE = 0.2
# What a connection that has been quiet may use at once. Its news may be what sets off a large plan.
_BURST_SECONDS = 2.0


class Throttle:
    def __init__(self) -> None:
        # When each peer's share will have paid for what it has used.
        self._paid_off_at: dict[str, float] = {}
        self._tidy_at = 1024

    @contextlib.contextmanager
    def charging(self, peer: str) -> Iterator[None]:
        """Count the time of some work against a peer. The work must not await."""
        began = time.monotonic()
        try:
            yield
        finally:
            self.charge(peer, began)

    def charge(self, peer: str, since: float) -> bool:
        """Count the time since then against a peer. True if it must now wait for its turn."""
        now = time.monotonic()
        used = min(now - since, _BURST_SECONDS)
        until = self._paid_off_at[peer] = max(now, self._paid_off_at.get(peer, now)) + used / _SHARE
        if len(self._paid_off_at) > self._tidy_at:
            self._paid_off_at = {p: at for p, at in self._paid_off_at.items() if at > now}
            self._tidy_at = 1024 + 2 * len(self._paid_off_at)
        return until - now > _BURST_SECONDS / _SHARE

    async def turn_of(self, peer: str) -> None:
        while (wait := self._debt(peer) - _BURST_SECONDS / _SHARE) > 0:
            await asyncio.sleep(wait)

    def _debt(self, peer: str) -> float:
        return self._paid_off_at.get(peer, 0.0) - time.monotonic()
