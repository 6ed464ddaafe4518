"""What one stream has yet to send."""

from __future__ import annotations

import asyncio
from collections import deque

from meshcoord_protocol.agent import Heartbeat, Order

MAX_UNSENT = 2048


class Outbox:
    def __init__(self) -> None:
        self.is_closed = False
        self._orders: deque[Order | Heartbeat] = deque()
        self._reader: asyncio.Future[None] | None = None

    def __len__(self) -> int:
        return len(self._orders)

    def put(self, order: Order | Heartbeat) -> None:
        """Queue an order.

        A reader that is far behind loses its stream, and gets the latest anew.
        """
        if len(self._orders) >= MAX_UNSENT:
            self._orders.clear()
            self.close()
        elif not self.is_closed:
            self._orders.append(order)
            self._wake_reader()

    def close(self) -> None:
        self.is_closed = True
        self._wake_reader()

    async def get(self) -> Order | Heartbeat | None:
        """The next order, or None once the outbox is closed and empty."""
        while not self._orders and not self.is_closed:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return self._orders.popleft() if self._orders else None

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
