"""Every RPC needs the token, bar health checks. An interceptor can't be forgotten on a new one."""

from __future__ import annotations

import hmac
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc

from meshcoord_protocol.transport import TOKEN_HEADER, bearer

_OPEN_TO_ALL = "/grpc.health.v1.Health/"


class TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._expected = bearer(token).encode()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get(TOKEN_HEADER, "")
        matches = hmac.compare_digest(str(given).encode(), self._expected)
        if matches or handler_call_details.method.startswith(_OPEN_TO_ALL):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> NoReturn:
            why = "the token is wrong" if given else "it needs a token, and we have none"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, why)

        return grpc.stream_stream_rpc_method_handler(refuse)
