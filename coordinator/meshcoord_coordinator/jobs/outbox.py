"""What one stream has yet to send."""

from __future__ import annotations

import asyncio
from collections import deque

from meshcoord_protocol.agent import Order

MAX_UNSENT = 2048


class Outbox:
    def __init__(self) -> None:
        self.is_closed = False
        self._orders: deque[Order] = deque()
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._orders)

    def put(self, order: Order) -> None:
        """Queue an order.

        A reader that is far behind loses its stream, and gets the latest anew.
        """
        if len(self._orders) >= MAX_UNSENT:
            self._orders.clear()
            self.close()
        elif not self.is_closed:
            self._orders.append(order)
            self._changed.set()

    def close(self) -> None:
        self.is_closed = True
        self._changed.set()

    async def get(self) -> Order | None:
        """The next order, or None once the outbox is closed and empty."""
        while not self._orders and not self.is_closed:
            self._changed.clear()
            await self._changed.wait()
        return self._orders.popleft() if self._orders else None
