"""The operator client's calls, made to whichever coordinator leads."""

from __future__ import annotations

import queue
import time
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from meshcoord_common.rpc import transport
from meshcoord_common.rpc.leader_search import Candidates, LeaderSearch
from meshcoord_common.rpc.tls import Tls
from meshcoord_common.rpc.transport import NotLeader, Unreachable
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Error
from meshcoord_protocol.v1.operator_pb2 import LocateRequest
from meshcoord_protocol.v1.operator_pb2_grpc import OperatorServiceStub

_LOCATE_SECONDS = 5.0
# How long we wait for a standby to take over.
_FAILOVER_SECONDS = 8.0


class LeaderRpc:
    def __init__(self, addresses: Sequence[Address], token: str | None, tls: Tls) -> None:
        self._candidates = Candidates(addresses)
        self._metadata = transport.metadata(token)
        self._tls = tls
        self._channels: dict[Address, grpc.Channel] = {}
        self._leader: Address | None = None

    def make(
        self, method: str, request: object, timeout: float | None, repeatable: bool = True
    ) -> Iterator[Any]:
        """Call a method, and yield its replies. None means that a new leader will repeat them."""
        deadline = None
        while True:
            address = self._leader = self._leader or self._find_leader()
            try:
                replies = getattr(self._stub(address), method)(request, timeout, self._metadata)
                for reply in replies if isinstance(replies, Iterator) else [replies]:
                    deadline = None
                    yield reply
                return
            except grpc.RpcError as failed:
                error = self._error(failed, address)
            self._leader = None
            may_have_moved = isinstance(error, Unreachable) and len(self._candidates.addresses) > 1
            deadline = deadline or time.monotonic() + _FAILOVER_SECONDS
            is_worth_it = isinstance(error, NotLeader) or (may_have_moved and repeatable)
            if not is_worth_it or time.monotonic() > deadline:
                raise error
            time.sleep(0.1)
            yield None

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def _find_leader(self) -> Address:
        first, *others = self._candidates.addresses
        if not others:
            return first
        deadline = time.monotonic() + _FAILOVER_SECONDS
        while True:
            search = self._ask_all()
            if search.leader:
                return search.leader
            if not search.expects_failover or time.monotonic() > deadline:
                raise search.why_none
            time.sleep(0.2)

    def _ask_all(self) -> LeaderSearch:
        """Ask each candidate once, and those that they name, until one is known to lead."""
        search = LeaderSearch(self._candidates)
        answers: queue.SimpleQueue[tuple[Address, Any]] = queue.SimpleQueue()
        calls: dict[Address, Any] = {}
        while search.unheard and not search.leader:
            calls |= {
                each: self._locate(each, answers) for each in search.unheard if each not in calls
            }
            address, call = answers.get()
            if failed := call.exception():
                search.on_error(address, self._error(failed, address))
            else:
                search.on_answer(address, call.result().term, call.result().in_doubt)
        return search

    def _locate(self, address: Address, answers: queue.SimpleQueue[tuple[Address, Any]]) -> Any:
        call = self._stub(address).Locate.future(LocateRequest(), _LOCATE_SECONDS, self._metadata)
        call.add_done_callback(lambda answer: answers.put((address, answer)))
        return call

    def _stub(self, address: Address) -> Any:
        if address not in self._channels:
            options = transport.keepalive_options(transport.FROZEN_SECONDS)
            self._channels[address] = transport.open_channel(grpc, address, self._tls, options)
        return OperatorServiceStub(self._channels[address])

    def _error(self, failed: object, address: Address) -> Error:
        error = transport.error_for(failed, address)
        self._candidates.learn_from(error)
        if isinstance(error, Unreachable):
            # A new channel dials at once, where this one would back off.
            self._channels.pop(address).close()
        return transport.with_tls_in_mind(error, address, self._tls)
