"""Which of several coordinators leads."""

from __future__ import annotations

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from meshcoord_common.rpc import transport
from meshcoord_common.rpc.tls import PLAIN, Tls
from meshcoord_common.rpc.transport import NotLeader
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.limits import MAX_COORDINATORS
from meshcoord_protocol.v1 import operator_pb2, operator_pb2_grpc

_ANSWER_SECONDS = 10.0
_PAUSE_SECONDS = 0.5
_REPORT_SECONDS = 1.0


@dataclass(frozen=True)
class Coordinators:
    addresses: Sequence[Address]
    token: Callable[[], str | None]
    tls: Tls = PLAIN


class LeaderLookup:
    """It asks all of them at once, since one that has frozen would keep us waiting."""

    def __init__(self, coordinators: Coordinators) -> None:
        self._coordinators = coordinators
        # Leaders that standbys have named.
        self._hints: deque[Address] = deque(maxlen=MAX_COORDINATORS)

    @property
    def candidates(self) -> list[Address]:
        return [*self._coordinators.addresses, *self._hints]

    def learn_from(self, error: Error) -> None:
        if isinstance(error, NotLeader) and error.leader and error.leader not in self.candidates:
            self._hints.append(error.leader)

    async def find(self, least_term: int, on_trouble: Callable[[Error], None]) -> Address:
        """It goes on until it has found one, or `on_trouble` raises."""
        errors: dict[Address, Error] = {}
        asking: dict[asyncio.Task[None], Address] = {}
        report_at = time.monotonic() + _REPORT_SECONDS
        try:
            while True:
                for address in set(self.candidates).difference(asking.values()):
                    question = self._ask(address, least_term, errors.get(address))
                    asking[asyncio.create_task(question)] = address
                done, _ = await asyncio.wait(
                    asking, timeout=_REPORT_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                for task in done:
                    address = asking.pop(task)
                    try:
                        task.result()
                        return address
                    except Error as error:
                        errors[address] = error
                        self.learn_from(error)
                if errors and time.monotonic() >= report_at:
                    report_at = time.monotonic() + _REPORT_SECONDS
                    on_trouble(transport.most_telling(errors.values()))
        finally:
            for task in asking:
                task.cancel()

    async def _ask(self, address: Address, least_term: int, last_time: Error | None) -> None:
        tls, token = self._coordinators.tls, self._coordinators.token
        # A standby does the waiting for us, and answers the moment that it leads.
        is_standby = isinstance(last_time, NotLeader)
        if last_time and not is_standby:
            await asyncio.sleep(_PAUSE_SECONDS * random.uniform(0.5, 1.5))
        try:
            async with transport.open_channel(grpc.aio, address, tls, ()) as channel:
                stub: Any = operator_pb2_grpc.OperatorServiceStub(channel)
                request = operator_pb2.LocateRequest(patient=bool(last_time), least_term=least_term)
                leader = await stub.Locate(
                    request, timeout=_ANSWER_SECONDS, metadata=transport.metadata(token())
                )
        except grpc.aio.AioRpcError as failed:
            error = transport.error_for(failed, address)
            if not least_term:
                error = await asyncio.to_thread(transport.with_tls_in_mind, error, address, tls)
            raise error from None
        if leader.term < least_term:
            raise outdated(address, leader.term, least_term)


def outdated(address: Address, term: int, known: int) -> Error:
    return Unavailable(
        f"the coordinator at {address} is in term {term}, and we have heard from term {known}."
    )
