"""The agent's search for the leading coordinator. It ends with an open call to that one.

An address may be a balancer's, and lead each call to another coordinator, dead or alive. So no
call waits for an earlier one, and the very call that the leader has answered becomes the stream.
"""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from meshcoord_agent.connection.attach_call import AttachCall
from meshcoord_agent.network.reachability import dial
from meshcoord_common.background import BackgroundTasks
from meshcoord_common.condition import Condition
from meshcoord_common.rpc import transport
from meshcoord_common.rpc.leader_search import Candidates, LeaderSearch
from meshcoord_common.rpc.routes import routes_to
from meshcoord_common.rpc.tls import PLAIN, Tls
from meshcoord_common.rpc.transport import Unreachable
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import AgentMessage, Heartbeat, Leader, LocateRequest
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.job import JobSpec

# Thousands of hosts may be waiting for their answers at once.
_CONNECT_SECONDS, _ANSWER_SECONDS = 10.0, 60.0
# From one call to the next. A host that the job has yet to welcome has nothing to lose by waiting.
FIRST_PAUSE, LONGEST_PAUSE, _NEWCOMERS_PATIENCE = 0.02, 0.5, 2.0
# What all of a job's hosts together may add to the load of a coordinator that is alive.
_CALLS_A_SECOND = 500
_MOST_OPEN_CALLS = 20
_REPORT_SECONDS = 1.0


@dataclass(frozen=True)
class Coordinators:
    addresses: Sequence[Address]
    token: Callable[[], str | None]
    tls: Tls = PLAIN


class LeaderLookup:
    """What outlasts one search: the candidates, and how to reach each."""

    def __init__(self, coordinators: Coordinators, spec: JobSpec) -> None:
        self.coordinators = coordinators
        self.candidates = Candidates(coordinators.addresses)
        # A proxy accepts our connections, so that one is open shows nothing of the coordinator.
        self.is_proxied = False
        # An elastic job may turn out to have fewer.
        self.hosts = spec.nnodes
        self._connect_seconds = max(1.0, min(_CONNECT_SECONDS, spec.join_timeout))
        self._routes: dict[Address, list[tuple[str, str]]] = {}
        self._resolving: set[Address] = set()

    @property
    def gentle_pause(self) -> float:
        return max(LONGEST_PAUSE, self.hosts / _CALLS_A_SECOND)

    @property
    def answer_seconds(self) -> float:
        return _MOST_OPEN_CALLS * self.gentle_pause if self.is_proxied else _ANSWER_SECONDS

    async def find(
        self, known_term: int, on_error: Callable[[Error], None], is_later: bool = False
    ) -> AttachCall:
        """A leader of this term or a later one. Meanwhile `on_error` is told why there is none."""
        return await _Search(self, known_term, is_later).run(on_error)

    async def ask(self, call: AttachCall, request: LocateRequest) -> Leader:
        """Open the call, and ask whether the other end leads. Raises an Error if it doesn't."""
        address, tls, began = call.address, self.coordinators.tls, time.monotonic()
        try:
            return await asyncio.wait_for(self._ask(call, request), self.answer_seconds)
        except asyncio.TimeoutError:
            raise Unavailable(f"the coordinator at {address} did not answer in time.") from None
        except Unreachable as error:
            # gRPC doesn't quite say why it can't connect.
            await _dial(address, max(1.0, began + self._connect_seconds - time.monotonic()))
            if request.known_term:
                raise
            raise await asyncio.to_thread(transport.with_tls_in_mind, error, address, tls) from None

    async def _ask(self, call: AttachCall, request: LocateRequest) -> Leader:
        ips, coordinators = await self._ips(call.address), self.coordinators
        await call.open(ips, coordinators.token(), coordinators.tls, self._connect_seconds)
        await call.write(AgentMessage(replace(request, ip=call.our_ip, port=call.address.port)))
        while isinstance(answer := (await call.read()).body, Heartbeat):
            self.is_proxied = True
        if not isinstance(answer, Leader):
            raise Unavailable(f"the server at {call.address} gave no answer.")
        return answer

    async def _ips(self, address: Address) -> tuple[str, str]:
        """Ours and the coordinator's. A name server may have died with it, and keep us waiting."""
        if address not in self._routes or address not in self._resolving:
            self._resolving.add(address)
            try:
                self._routes[address] = await asyncio.to_thread(routes_to, address)
            finally:
                self._resolving.discard(address)
        routes = self._routes[address]
        return routes[0] if len(routes) == 1 else await _dial(address, self._connect_seconds)


class _Search:
    def __init__(self, lookup: LeaderLookup, known_term: int, is_later: bool) -> None:
        self._lookup, self._known_term, self._is_later = lookup, known_term, is_later
        self._least_term = known_term + 1 if is_later else known_term
        self._answers = LeaderSearch(lookup.candidates, self._least_term)
        self._answered: dict[Address, AttachCall] = {}
        self._crash: BaseException | None = None
        self._tasks = BackgroundTasks(on_crash=self._on_crash)
        self._state = Condition()

    async def run(self, on_error: Callable[[Error], None]) -> AttachCall:
        answers, asked = self._answers, set[Address]()
        report_at = time.monotonic() + _REPORT_SECONDS
        try:
            while not answers.leader:
                if self._crash:
                    raise self._crash
                for address in set(answers.to_ask) - asked:
                    asked.add(address)
                    self._tasks.start(self._keep_asking(address))
                # Of several, some are expected to fail before the leader answers.
                if answers.errors and (len(asked) == 1 or time.monotonic() >= report_at):
                    report_at = time.monotonic() + _REPORT_SECONDS
                    on_error(answers.why_none)
                await self._state.next_change(_REPORT_SECONDS)
            return self._answered.pop(answers.leader)
        finally:
            self._tasks.cancel()
            for call in self._answered.values():
                await call.close()

    async def _keep_asking(self, address: Address) -> None:
        longest = self._lookup.gentle_pause if self._is_later else LONGEST_PAUSE
        pause = FIRST_PAUSE
        while await self._state.until(lambda: address in self._answers.to_ask):
            call, began = AttachCall(address), time.monotonic()
            asking = self._tasks.start(self._ask(call))
            await self._wait_for(call, asking)
            await asyncio.sleep(began + pause * random.uniform(0.5, 1) - time.monotonic())
            pause = min(2 * pause, longest)

    async def _wait_for(self, call: AttachCall, asking: asyncio.Task[object]) -> None:
        """Return when the call has ended, or another may well fare better."""
        lookup = self._lookup
        if call.address in lookup.coordinators.addresses:
            # A coordinator that a whole job is calling is as slow to greet as a dead one.
            patience = max(lookup.gentle_pause, 0 if self._known_term else _NEWCOMERS_PATIENCE)
            await asyncio.wait([asking], timeout=patience * random.uniform(0.5, 1))
            if lookup.is_proxied or not call.is_connected:
                return
        await asyncio.wait([asking])

    async def _ask(self, call: AttachCall) -> None:
        address, named = call.address, self._lookup.coordinators.addresses
        # A follower does the waiting for us, and answers the moment that it leads. But a balancer
        # may lead the next call to one that leads already.
        may_be_balancer = len(named) == 1 and address in named
        patient = address in self._answers.errors and not may_be_balancer
        unused: AttachCall | None = call
        try:
            request = LocateRequest(patient, self._least_term, self._known_term)
            leader = await self._lookup.ask(call, request)
            self._answers.on_answer(address, leader.term, leader.in_doubt)
            if leader.term >= self._least_term:
                unused, self._answered[address] = self._answered.get(address), call
        except Error as error:
            self._answers.on_error(address, error)
        finally:
            self._state.changed()
            if unused:
                await unused.close()

    def _on_crash(self, error: BaseException) -> None:
        self._crash = error
        self._state.changed()


async def _dial(address: Address, timeout: float) -> tuple[str, str]:
    try:
        return await dial(address, timeout)
    except Unavailable as error:
        raise type(error)(f"can't reach a coordinator at {address}: {error}.") from None
