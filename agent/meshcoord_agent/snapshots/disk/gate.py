"""Holding back a host's first workers until it knows that the folder is theirs to use."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from meshcoord_agent.snapshots.disk.host import HostDisk
from meshcoord_common.condition import Condition
from meshcoord_protocol.agent import Order, Refusal, Start
from meshcoord_protocol.errors import Error
from meshcoord_protocol.job import Outcome

# For the folder to answer, on a host that has come to a job which is under way.
_RESTART_SECONDS = 10.0
# For the coordinator to end the job, once it has been told why this host can't start.
_REFUSAL_SECONDS = 5.0


class StartGate:
    def __init__(
        self, disk: HostDisk, deliver: Callable[[Order], None], say: Callable[[str], None]
    ) -> None:
        self.disk, self._deliver, self._say = disk, deliver, say
        # A Start, and the orders since. None once all pass straight through.
        self._held: list[Order] | None = []
        self._is_restart = self._has_lost_stream = False
        self._state = Condition()

    def on_order(self, order: Order) -> None:
        self.disk.on_order(order)
        if self._held is None or not (self._held or isinstance(order, Start)):
            self._deliver(order)
            return
        self._held.append(order)
        if isinstance(order, Outcome):
            self._held = [order]
            self._open()
        elif isinstance(order, Start) and order.assignment.generation:
            self._is_restart = True
            asyncio.get_running_loop().call_later(_RESTART_SECONDS, self._open)
        self._state.changed()

    def on_stream_failed(self) -> None:
        self.disk.on_stream_failed()
        self._has_lost_stream = True
        self._state.changed()

    async def open(self, say_of_job: Callable[[str], None]) -> None:
        try:
            await self.disk.open(say_of_job)
        except Error as error:
            # If the job ended now, the hosts that are yet to come would wait for its coordinator.
            await self._state.until(lambda: self._held != [] or self._has_lost_stream)
            if self._is_restart:
                self._say(f"warning: this host can write no snapshot to disk: {error}")
            else:
                self.disk.refuse(str(error))
                await self._state.until(lambda: not self._held, _REFUSAL_SECONDS)
                self._deliver(Refusal(str(error)))
        self._open()

    def _open(self) -> None:
        held, self._held = self._held or (), None
        for order in held:
            self._deliver(order)
