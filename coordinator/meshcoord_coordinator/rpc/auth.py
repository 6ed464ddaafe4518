"""The token check for every RPC but health checks. As an interceptor, it can't be forgotten."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc

from meshcoord_common.rpc.transport import TOKEN_HEADER, bearer

_OPEN_TO_ALL = "/grpc.health.v1.Health/"


def has_token(header: str, token: str) -> bool:
    """Whether the caller has the token. It takes constant time, and hides the length too."""
    given, expected = (
        hashlib.sha256(text.encode(errors="replace")).digest() for text in (header, bearer(token))
    )
    return hmac.compare_digest(given, expected)


class TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token
        # It gets the method, the peer, and whether that has any token.
        self.on_refusal: Callable[[str, str, bool], None] = lambda *_: None

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get(TOKEN_HEADER, "")
        matches = has_token(str(given), self._token)
        if matches or handler_call_details.method.startswith(_OPEN_TO_ALL):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> NoReturn:
            why = "the token is wrong" if given else "it needs a token, and we have none"
            self.on_refusal(handler_call_details.method, context.peer(), bool(given))
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, why)

        return grpc.stream_stream_rpc_method_handler(refuse)
