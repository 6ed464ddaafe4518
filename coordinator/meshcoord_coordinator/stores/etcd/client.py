"""Calls to an etcd cluster: to whichever member answers, logged in if need be. They block.

aetcd's own client has no TLS and one endpoint, so we use its stubs on channels of our own.
"""

from __future__ import annotations

from typing import Any

import grpc
from aetcd import rpc

from meshcoord_common.rpc import transport
from meshcoord_common.rpc.tls import Tls
from meshcoord_coordinator.stores.etcd.url import EtcdUrl
from meshcoord_protocol.errors import Unavailable, UsageError

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 300),
    # etcd takes pings that are less than 5 s apart for abuse.
    *transport.keepalive_options(20),
)
# A member that is cut off from the rest should say so, not wait.
_METADATA = (("hasleader", "true"),)
_LOGIN_SECONDS = 5.0
_STALE_LOGIN = ("invalid auth token", "revision of auth store is old", "user name is empty")
_REFUSALS = ("authentication failed", "permission denied", "user name is empty")
_LOG_IN = "Give a user who may read and write its prefix, as in etcd://USER@HOST:PORT/PREFIX."


class EtcdClient:
    def __init__(self, url: EtcdUrl, tls: Tls) -> None:
        self._url = url
        self._tls = tls
        self._channels = [transport.open_channel(grpc, at, tls, _OPTIONS) for at in url.endpoints]
        self._favourite = 0
        self._token: str | None = None
        self._has_worked = False

    def range(self, timeout: float, **fields: Any) -> Any:
        return self._call(rpc.KVStub, "Range", rpc.RangeRequest(**fields), timeout)

    def transact(self, timeout: float, **fields: Any) -> Any:
        return self._call(rpc.KVStub, "Txn", rpc.TxnRequest(**fields), timeout)

    def grant(self, timeout: float, seconds: int) -> int:
        request = rpc.LeaseGrantRequest(TTL=seconds)
        return int(self._call(rpc.LeaseStub, "LeaseGrant", request, timeout).ID)

    def refresh(self, timeout: float, lease: int) -> bool:
        """Renew a lease. Returns False if etcd says that it has run out."""
        request = rpc.LeaseKeepAliveRequest(ID=lease)
        reply = self._call(rpc.LeaseStub, "LeaseKeepAlive", request, timeout)
        return reply is None or reply.TTL > 0

    def revoke(self, timeout: float, lease: int) -> None:
        self._call(rpc.LeaseStub, "LeaseRevoke", rpc.LeaseRevokeRequest(ID=lease), timeout)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _call(self, service: Any, method: str, request: object, timeout: float) -> Any:
        """Try each member in turn, each for `timeout`.

        A call that timed out may still take effect.
        """
        first, members, why = self._favourite, len(self._channels), ""
        for index in (each % members for each in range(first, first + members)):
            try:
                reply = self._call_member(index, service, method, request, timeout)
            except grpc.RpcError as error:
                why = _reason(error)
                if any(refusal in why for refusal in _REFUSALS):
                    raise UsageError(f"can't use {self._url}: {why}.\n{_LOG_IN}") from None
            else:
                self._favourite, self._has_worked = index, True
                return reply
        for endpoint in () if self._has_worked else self._url.endpoints:
            if mismatch := self._tls.mismatch_with(endpoint):
                raise UsageError(f"can't use etcd at {endpoint}: {mismatch}")
        raise Unavailable(f"can't use {self._url}: {why}")

    def _call_member(
        self, index: int, service: Any, method: str, request: object, timeout: float
    ) -> Any:
        def attempt() -> Any:
            if self._url.user and self._token is None:
                self._token = self._log_in(index)
            metadata = (*_METADATA, ("token", self._token)) if self._token else _METADATA
            call = getattr(service(self._channels[index]), method)
            if method == "LeaseKeepAlive":
                return next(call(iter([request]), timeout, metadata), None)
            return call(request, timeout, metadata)

        try:
            return attempt()
        except grpc.RpcError as error:
            if not any(sign in _reason(error) for sign in _STALE_LOGIN):
                raise
        self._token = None
        return attempt()

    def _log_in(self, index: int) -> str:
        request = rpc.AuthenticateRequest(name=self._url.user, password=self._url.password)
        try:
            auth = rpc.AuthStub(self._channels[index])
            return str(auth.Authenticate(request, _LOGIN_SECONDS, _METADATA).token)
        except grpc.RpcError as error:
            if "authentication is not enabled" in _reason(error):
                return ""
            raise


def _reason(error: Any) -> str:
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer"
    return str(error.details() or error.code().name).rpartition(": ")[2]
