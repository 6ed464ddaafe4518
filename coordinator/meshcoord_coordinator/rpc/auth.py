"""The token check for every RPC but health checks. As an interceptor, it can't be forgotten."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from meshcoord_common.rpc import sealing
from meshcoord_common.rpc.transport import TOKEN_HEADER, bearer
from meshcoord_coordinator.rpc.errors import TRAILERS, Context, errors_as_status
from meshcoord_protocol.errors import UsageError

_OPEN_TO_ALL, _OURS = "/grpc.health.v1.Health/", "/meshcoord."
_REQUEST_SECONDS = 60.0


def has_token(header: str, token: str) -> bool:
    return _are_equal(header, bearer(token))


def _are_equal(*texts: str) -> bool:
    """It takes constant time, and hides the lengths too."""
    given, expected = (hashlib.sha256(text.encode(errors="replace")).digest() for text in texts)
    return hmac.compare_digest(given, expected)


class TokenInterceptor(grpc.aio.ServerInterceptor):
    """Our own callers seal their calls. Others, such as grpcurl, may send the token itself."""

    def __init__(self, token: str | None) -> None:
        """With no token, anyone is let in."""
        self._token = token
        # It gets the method, the peer, and whether that has any token.
        self.on_refusal: Callable[[str, str, bool], None] = lambda *_: None

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        token, method = self._token, handler_call_details.method
        given = str(dict(handler_call_details.invocation_metadata or ()).get(TOKEN_HEADER, ""))
        scheme, nonce, *_ = *given.split(" "), ""
        if scheme == sealing.SCHEME and method.startswith(_OURS):
            if not token or _are_equal(given, sealing.header_for(token, nonce)):
                handler = await continuation(handler_call_details)
                serve = partial(self._serve_sealed, handler, method, nonce)
                return handler and grpc.stream_stream_rpc_method_handler(serve)
        elif not token or has_token(given, token) or method.startswith(_OPEN_TO_ALL):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(partial(self._refuse, method, bool(given)))

    async def _refuse(self, method: str, has_one: bool, _: object, context: Context) -> None:
        why = "the token is wrong" if has_one else "it needs a token, and we have none"
        self.on_refusal(method, context.peer(), has_one)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, why, TRAILERS)

    async def _serve_sealed(
        self, handler: Any, method: str, theirs: str, _: object, context: Context
    ) -> None:
        """Nothing is done or told before a message has opened, since a header can be replayed."""
        seal, ours = sealing.Seal(), sealing.new_nonce()
        if self._token:
            seal = sealing.TokenSeal(self._token, method, (theirs, ours), is_caller=False)
        await context.send_initial_metadata([(sealing.NONCE_HEADER, ours)] if self._token else [])
        sealed = _SealedContext(context, seal)
        if handler.stream_stream:
            await handler.stream_stream(None, sealed)
            return
        async with errors_as_status(context):
            try:
                message = await asyncio.wait_for(sealed.read(), _REQUEST_SECONDS)
                request = handler.request_deserializer(message)
            except (asyncio.TimeoutError, DecodeError, TypeError):
                raise UsageError("a call must begin with its request.") from None
        if handler.unary_unary:
            reply = await handler.unary_unary(request, sealed)
            await sealed.write(handler.response_serializer(reply))
        else:
            async for reply in handler.unary_stream(request, sealed):
                await sealed.write(handler.response_serializer(reply))
        context.set_trailing_metadata([(sealing.END_TRAILER, seal.close(b""))])


class _SealedContext:
    def __init__(self, context: Context, seal: sealing.Seal) -> None:
        self._context, self._seal = context, seal
        self.peer, self.abort = context.peer, context.abort
        self.invocation_metadata = context.invocation_metadata

    async def read(self) -> object:
        message = await self._context.read()
        return self._seal.open(message) if isinstance(message, bytes) else message

    async def write(self, message: bytes) -> None:
        await self._context.write(self._seal.close(message))
