"""The agent's stream to the coordinator, made again whenever it breaks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import NoReturn

from meshcoord_agent.connection.attach_call import AttachCall
from meshcoord_agent.connection.leader_lookup import (
    FIRST_PAUSE,
    LONGEST_PAUSE,
    Coordinators,
    LeaderLookup,
)
from meshcoord_agent.core.outage import is_refusal
from meshcoord_agent.network.interfaces import outside_ips
from meshcoord_common.background import BackgroundTasks
from meshcoord_common.condition import Condition
from meshcoord_common.rpc.transport import FROZEN_SECONDS, NotACoordinator, NotLeader, Unreachable
from meshcoord_protocol.address import is_loopback
from meshcoord_protocol.agent import (
    AgentMessage,
    AgentUpdate,
    Heartbeat,
    HostStatus,
    Join,
    KnownState,
    LogChunk,
    Order,
    Start,
    StoreTrouble,
    Welcome,
)
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.job import Decided
from meshcoord_protocol.snapshots import Holdings

# A coordinator is taken for dead when this many of its heartbeats are overdue.
_BEATS_OF_PATIENCE = 2.5


class CoordinatorStream:
    def __init__(
        self,
        coordinators: Coordinators,
        join: Join,
        on_order: Callable[[Order], None],
        on_error: Callable[[Error], None],
        known: Callable[[], KnownState | None] = lambda: None,
    ) -> None:
        """`on_order` gets each order, and `on_error` each failure, after which we try again.

        Each stream begins with a Welcome, after which the host should send its state again.
        """
        self._lookup = LeaderLookup(coordinators, join.spec)
        self._join = join
        self._on_order = on_order
        self._on_error = on_error
        self._known = known
        self._began = time.monotonic()
        self._term = 0
        self._attached = False
        self._closing = False
        # While our coordinator can't use its store, the search for one that has replaced it.
        self._search = BackgroundTasks(on_crash=self._end_stream)
        # How the current stream ends: with an error, or with a call to such a replacement.
        self._ending: asyncio.Future[AttachCall] | None = None
        self._silence_timer: asyncio.TimerHandle | None = None
        # Messages carry state, so a newer one replaces an unsent one about the same thing.
        self._unsent: dict[object, AgentUpdate | Heartbeat] = {}
        self._state = Condition()

    def send(self, update: AgentUpdate) -> None:
        if self._attached:
            self._queue(update)

    def forget_run(self) -> None:
        """Join as a newcomer next time."""
        self._join, self._term = replace(self._join, run_id=""), 0

    async def flush(self, timeout: float) -> None:
        """Send what is unsent, and wait for the coordinator to end the stream in answer."""
        self._closing = True
        self._state.changed()
        await self._state.until(lambda: not self._attached, timeout)

    async def run(self) -> NoReturn:
        pause = FIRST_PAUSE
        while True:
            call = await self._lookup.find(self._term, self._report)
            try:
                while True:
                    call = await self._attach(call)
            except Error as error:
                pause = FIRST_PAUSE if self._attached else min(2 * pause, LONGEST_PAUSE)
                if is_refusal(error):
                    pause = LONGEST_PAUSE
                self._attached = False
                self._state.changed()
                if self._closing:
                    await asyncio.Future()
                if not isinstance(error, NotLeader):  # The search will tell, if none other leads.
                    self._report(error)
            await asyncio.sleep(pause)

    def _report(self, error: Error) -> None:
        if isinstance(error, NotACoordinator) and self._term:
            # A coordinator was there before, so this is a load balancer that has none for now.
            error = Unavailable(str(error))
        self._on_error(error)

    async def _attach(self, call: AttachCall) -> AttachCall:
        """Run one stream until it breaks. If another coordinator takes over, return its call."""
        self._attached = False
        self._unsent.clear()
        self._ending = asyncio.get_running_loop().create_future()
        tasks = BackgroundTasks(on_crash=self._end_stream)
        tasks.start(self._write(call))
        tasks.start(self._read(call))
        try:
            return await self._ending
        finally:
            tasks.cancel()
            self._search.cancel()
            if self._silence_timer:
                self._silence_timer.cancel()
            await call.close()

    def _end_stream(self, error: BaseException) -> None:
        if self._ending and not self._ending.done():
            self._ending.set_exception(error)

    async def _read(self, call: AttachCall) -> None:
        has_heartbeats = False
        self._expect_word(call, self._lookup.answer_seconds)
        while True:
            match (await call.read()).body:
                case Heartbeat(seconds) as beat:
                    has_heartbeats = self._lookup.is_proxied = True
                    self._expect_word(call, max(FROZEN_SECONDS, _BEATS_OF_PATIENCE * seconds))
                    self._queue(beat)
                case order if isinstance(order, Order):
                    if self._silence_timer and not has_heartbeats:
                        self._silence_timer.cancel()  # From here on, gRPC's pings will tell.
                    self._receive(order)

    def _expect_word(self, call: AttachCall, seconds: float) -> None:
        if self._silence_timer:
            self._silence_timer.cancel()
        silence = Unreachable(f"the coordinator at {call.address} has fallen silent.")
        loop = asyncio.get_running_loop()
        self._silence_timer = loop.call_later(seconds, self._end_stream, silence)

    def _queue(self, update: AgentUpdate | Heartbeat) -> None:
        self._unsent[_subject(update)] = update
        self._state.changed()

    async def _write(self, call: AttachCall) -> None:
        await call.write(AgentMessage(self._join_for(call)))
        async for message in self._outgoing():
            await call.write(message)
        await call.done_writing()

    def _join_for(self, call: AttachCall) -> Join:
        join, port = self._join, call.address.port
        ip = join.host.address or call.our_ip
        host = replace(join.host, address=ip, coordinator_address=call.their_ip)
        others = outside_ips() if is_loopback(ip) else ()
        host = replace(host, coordinator_port=port, other_addresses=others)
        known, age = self._known() if join.run_id else None, time.monotonic() - self._began
        return replace(join, host=host, known=known, port=port, age=age, time=time.time())

    async def _outgoing(self) -> AsyncIterator[AgentMessage]:
        told = None
        while await self._state.until(lambda: self._unsent or self._closing) and self._unsent:
            # Workers' output waits for all else.
            subject = min(self._unsent, key=lambda key: isinstance(self._unsent[key], LogChunk))
            update = self._unsent.pop(subject)
            holdings = None
            if isinstance(update, Holdings) and next(iter(self._unsent), None) is HostStatus:
                holdings, update = update, self._unsent.pop(HostStatus)
            if isinstance(update, HostStatus):
                # The workers' reports are most of a status, and would be most of a restart's cost.
                earlier, told = told, (update.generation, update.workers)
                if told == earlier:
                    update = replace(update, workers=(), same_workers=True)
            yield AgentMessage(update, holdings)

    def _receive(self, order: Order) -> None:
        if isinstance(order, Welcome):
            host = replace(self._join.host, id=order.host_id)
            self._join = replace(self._join, run_id=order.run_id, host=host)
            self._term, self._attached = order.term, True
        elif isinstance(order, Start):
            self._lookup.hosts = order.assignment.hosts
        elif isinstance(order, StoreTrouble):
            self._search.cancel()
            if order.why:
                self._search.start(self._find_successor())
        self._on_order(order)

    async def _find_successor(self) -> None:
        call = await self._lookup.find(self._term, lambda _: None, is_later=True)
        if self._ending and not self._ending.done():
            self._ending.set_result(call)
        else:
            await call.close()


def _subject(update: AgentUpdate | Heartbeat) -> object:
    if isinstance(update, LogChunk):
        return update.number, update.generation, update.rank
    return update.name if isinstance(update, Decided) else type(update)
