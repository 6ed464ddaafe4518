"""Calls that are encrypted under keys made from the token, so that the token is never sent.

Each end gives a random nonce in its headers, and the keys depend on both. So a recording of one
call is of no use in another. Unlike TLS, this needs no certificates, passes through HTTP/2 proxies,
and shares its port with callers that know only plain gRPC.
"""

from __future__ import annotations

import hmac
import itertools
import secrets
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import DecodeError

from meshcoord_common.rpc.transport import TOKEN_HEADER
from meshcoord_protocol.errors import Unavailable

SCHEME, NONCE_HEADER, END_TRAILER = "Sealed", "meshcoord-nonce", "meshcoord-end-bin"


class Seal:
    """One end of one call. This kind is for a call with no token, and changes nothing."""

    def close(self, message: bytes) -> bytes:
        return message

    def open(self, message: bytes) -> bytes:
        return message

    def check_end(self, trailers: Iterable[tuple[str, Any]] | None) -> None:
        """A call that succeeds ends with one more sealed message, in its trailers."""
        try:
            self.open(next((value for key, value in trailers or () if key == END_TRAILER), b""))
        except Unavailable:
            raise Unavailable("the answer ended early, or isn't the coordinator's.") from None

    def read(self, kind: Any, message: bytes) -> Any:
        """Open a reply, and parse it as this kind of protobuf message."""
        try:
            return kind.FromString(self.open(message))
        except DecodeError:
            raise Unavailable("a reply came that isn't one of a coordinator's.") from None


class TokenSeal(Seal):
    """Messages are numbered, so none can be left out, repeated or put out of order."""

    def __init__(self, token: str, method: str, nonces: tuple[str, str], is_caller: bool) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        keys = [AESGCM(_derive(token, end, method, *nonces)) for end in ("caller", "coordinator")]
        self._ours, self._theirs = keys if is_caller else reversed(keys)
        self._sent, self._received = itertools.count(), itertools.count()
        self._invalid = InvalidTag

    def close(self, message: bytes) -> bytes:
        return self._ours.encrypt(next(self._sent).to_bytes(12, "big"), message, None)

    def open(self, message: bytes) -> bytes:
        try:
            return self._theirs.decrypt(next(self._received).to_bytes(12, "big"), message, None)
        except self._invalid:
            raise Unavailable("a message came that wasn't sealed with the token.") from None


class Greeting:
    """The caller's side. With a token, it sends nothing before the other's headers have come."""

    def __init__(self, token: str | None, method: str) -> None:
        self._token, self._method, self._nonce = token, method, new_nonce()
        self.metadata = ((TOKEN_HEADER, header_for(token, self._nonce)),) if token else ()

    def seal(self, headers: Iterable[tuple[str, Any]] | None) -> Seal:
        """A coordinator that has no token gives no nonce."""
        theirs = next((value for key, value in headers or () if key == NONCE_HEADER), None)
        if not (self._token and theirs):
            return Seal()
        return TokenSeal(self._token, self._method, (self._nonce, theirs), is_caller=True)


def new_nonce() -> str:
    return secrets.token_hex(16)


def header_for(token: str, nonce: str) -> str:
    """It lets a wrong token be refused at once. By itself, it opens nothing."""
    return f"{SCHEME} {nonce} {_derive(token, 'header', nonce).hex()}"


def _derive(token: str, *purpose: str) -> bytes:
    return hmac.digest(token.encode(), "\n".join(purpose).encode(errors="replace"), "sha256")
