"""The operator client's calls, made to whichever coordinator leads."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from meshcoord_common.rpc import transport
from meshcoord_common.rpc.leader_search import Candidates, LeaderSearch
from meshcoord_common.rpc.sealing import Greeting
from meshcoord_common.rpc.tls import Tls
from meshcoord_common.rpc.transport import NotLeader, Unreachable
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Error, Unavailable
from meshcoord_protocol.v1.agent_pb2 import LocateRequest
from meshcoord_protocol.v1.operator_pb2 import DESCRIPTOR

_SERVICE = DESCRIPTOR.services_by_name["OperatorService"]
_LOCATE_SECONDS = 5.0
# How long we wait for a standby to take over.
_FAILOVER_SECONDS = 8.0


class LeaderRpc:
    def __init__(self, addresses: Sequence[Address], token: str | None, tls: Tls) -> None:
        self._candidates = Candidates(addresses)
        self._token, self._tls = token, tls
        self._channels: dict[Address, grpc.Channel] = {}
        self._leader: Address | None = None

    def make(
        self, method: str, request: Any, timeout: float | None, repeatable: bool = True
    ) -> Iterator[Any]:
        """Call a method, and yield its replies. None means that a new leader will repeat them."""
        deadline = None
        while True:
            address = self._leader = self._leader or self._find_leader()
            try:
                for reply in self._call(self._channel(address), method, request, timeout):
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
        asked: set[Address] = set()

        def locate(address: Address, channel: grpc.Channel) -> None:
            try:
                [answer] = self._call(channel, "Locate", LocateRequest(), _LOCATE_SECONDS)
                answers.put((address, answer))
            except Exception as error:
                answers.put((address, error))

        while search.unheard and not search.leader:
            for each in set(search.unheard) - asked:
                asked.add(each)
                threading.Thread(
                    target=locate, args=(each, self._channel(each)), daemon=True
                ).start()
            match answers.get():
                case address, grpc.RpcError() as failed:
                    search.on_error(address, self._error(failed, address))
                case address, Error() as error:
                    search.on_error(address, error)
                case _, Exception() as bug:
                    raise bug
                case address, answer:
                    search.on_answer(address, answer.term, answer.in_doubt)
        return search

    def _call(self, channel: Any, name: str, request: Any, timeout: float | None) -> Iterator[Any]:
        """To gRPC it is a stream, since the request is sealed only once the headers have come."""
        method, path = _SERVICE.methods_by_name[name], f"/{_SERVICE.full_name}/{name}"
        greeting, kind = Greeting(self._token, path), GetMessageClass(method.output_type)
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        call = channel.stream_stream(path)(iter(requests.get, None), timeout, greeting.metadata)
        try:
            seal = greeting.seal(call.initial_metadata() if self._token else None)
            requests.put(seal.close(request.SerializeToString()))
        finally:
            requests.put(None)
        replies = (seal.read(kind, reply) for reply in call)
        if method.server_streaming:
            yield from replies
        only = list(replies)
        seal.check_end(call.trailing_metadata())
        if not (method.server_streaming or only):
            raise Unavailable("the server gave no answer.")
        yield from only[:1]

    def _channel(self, address: Address) -> grpc.Channel:
        if address not in self._channels:
            options = transport.keepalive_options(transport.FROZEN_SECONDS)
            self._channels[address] = transport.open_channel(grpc, address, self._tls, options)
        return self._channels[address]

    def _error(self, failed: object, address: Address) -> Error:
        error = transport.error_for(failed, address)
        self._candidates.learn_from(error)
        if isinstance(error, Unreachable):
            # A new channel dials at once, where this one would back off.
            self._channels.pop(address).close()
        return transport.with_tls_in_mind(error, address, self._tls)
