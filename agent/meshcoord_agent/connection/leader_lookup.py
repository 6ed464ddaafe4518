"""The agent's calls in a search for the leading coordinator. It searches until it has found one."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import grpc

from meshcoord_agent.connection.sealed_call import SealedCall
from meshcoord_common.rpc import transport
from meshcoord_common.rpc.leader_search import Candidates, LeaderSearch
from meshcoord_common.rpc.tls import PLAIN, Tls
from meshcoord_common.rpc.transport import NotLeader
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.v1 import operator_pb2

_LOCATE = "/meshcoord.v1.OperatorService/Locate"
_ANSWER_SECONDS = 10.0
_PAUSE_SECONDS = 0.5
_REPORT_SECONDS = 1.0


@dataclass(frozen=True)
class Coordinators:
    addresses: Sequence[Address]
    token: Callable[[], str | None]
    tls: Tls = PLAIN


class LeaderLookup:
    def __init__(self, coordinators: Coordinators) -> None:
        self.candidates = Candidates(coordinators.addresses)
        self._coordinators = coordinators

    async def find(
        self, known_term: int, on_error: Callable[[Error], None], is_later: bool = False
    ) -> Address:
        """A leader of this term or a later one. Meanwhile `on_error` is told why there is none."""
        least_term = known_term + 1 if is_later else known_term
        search = LeaderSearch(self.candidates, least_term)
        calls: dict[asyncio.Task[None], Address] = {}
        report_at = time.monotonic() + _REPORT_SECONDS
        try:
            while not (leader := search.leader):
                if search.errors and time.monotonic() >= report_at:
                    report_at = time.monotonic() + _REPORT_SECONDS
                    on_error(search.why_none)
                for address in set(search.to_ask).difference(calls.values()):
                    calls[
                        asyncio.create_task(self._ask(address, least_term, known_term, search))
                    ] = address
                done, _ = await asyncio.wait(
                    calls, timeout=_REPORT_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                for call in done:
                    del calls[call]
                    call.result()
            return leader
        finally:
            for call in calls:
                call.cancel()

    async def _ask(
        self, address: Address, least_term: int, known_term: int, search: LeaderSearch
    ) -> None:
        tls, last_error = self._coordinators.tls, search.errors.get(address)
        # A standby does the waiting for us, and answers the moment that it leads.
        if last_error and not isinstance(last_error, NotLeader):
            await asyncio.sleep(_PAUSE_SECONDS * random.uniform(0.5, 1.5))
        request = operator_pb2.LocateRequest(
            patient=bool(last_error), least_term=least_term, known_term=known_term
        )
        try:
            token = self._coordinators.token()
            async with transport.open_channel(grpc.aio, address, tls, ()) as channel:
                call = SealedCall(channel, _LOCATE, token, _ANSWER_SECONDS)
                await call.greet()
                await call.write(request)
                await call.done_writing()
                answers = [each async for each in call.replies(operator_pb2.Leader)]
            if not answers:
                raise Unavailable(f"the server at {address} gave no answer.")
        except grpc.aio.AioRpcError as failed:
            error = transport.error_for(failed, address)
            if not least_term:
                error = await asyncio.to_thread(transport.with_tls_in_mind, error, address, tls)
            search.on_error(address, error)
        except Error as error:  # The token's file is unreadable, or the answer is not sound.
            search.on_error(address, error)
        else:
            search.on_answer(address, answers[0].term, answers[0].in_doubt)
