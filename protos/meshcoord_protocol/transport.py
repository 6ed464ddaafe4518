"""How we use gRPC: channel options, the token's header, and errors as status codes."""

from __future__ import annotations

import grpc

from meshcoord_protocol.address import Address
from meshcoord_protocol.credentials import HOW_TO_SHARE
from meshcoord_protocol.errors import Error, NotFound, Unauthenticated, Unavailable, UsageError
from meshcoord_protocol.limits import MAX_MESSAGE_BYTES

TOKEN_HEADER = "authorization"

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A proxy that is set for downloads would capture even 127.0.0.1.
    ("grpc.enable_http_proxy", 0),
    # A new channel must really dial, not inherit the back-off of one that failed.
    ("grpc.use_local_subchannel_pool", 1),
)


def keepalive_options(seconds: float) -> tuple[tuple[str, int], ...]:
    """Break a connection whose peer has been frozen or cut off for at most this long."""
    half_ms = max(1, min(int(seconds * 500), 2**30))
    return (
        ("grpc.keepalive_time_ms", half_ms),
        # Which of these two ends the wait for an answer depends on the version of gRPC.
        ("grpc.keepalive_timeout_ms", half_ms),
        ("grpc.http2.ping_timeout_ms", half_ms),
        ("grpc.http2.max_pings_without_data", 0),
    )


def bearer(token: str) -> str:
    return f"Bearer {token}"


def metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    return ((TOKEN_HEADER, bearer(token)),) if token else ()


def status_code(error: Error) -> grpc.StatusCode:
    if isinstance(error, NotFound):
        return grpc.StatusCode.NOT_FOUND
    if isinstance(error, UsageError):
        return grpc.StatusCode.INVALID_ARGUMENT
    # Not UNAVAILABLE, which gRPC itself uses for a broken connection.
    return grpc.StatusCode.ABORTED


def error_for(code: grpc.StatusCode, details: str | None, address: Address) -> Error:
    """What a failed call means for the caller."""
    match code:
        case grpc.StatusCode.NOT_FOUND:
            return NotFound(details)
        case grpc.StatusCode.INVALID_ARGUMENT:
            return UsageError(details)
        case grpc.StatusCode.ABORTED:
            return Unavailable(details)
        case grpc.StatusCode.UNAUTHENTICATED:
            return Unauthenticated(
                f"the coordinator at {address} refused us: {details}.\n{HOW_TO_SHARE}"
            )
        case grpc.StatusCode.UNIMPLEMENTED:
            return UsageError(f"the server at {address} is not a meshcoord coordinator.")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return Unavailable(f"the coordinator at {address} did not answer in time.")
    reason = (details or code.name).rpartition(": ")[2]
    return Unavailable(f"can't reach a coordinator at {address}: {reason}.")
