"""How we use gRPC: channel options, the token's header, and errors as status codes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import grpc

from meshcoord_common.rpc.credentials import HOW_TO_SHARE
from meshcoord_common.rpc.tls import Tls
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import (
    Error,
    NotFound,
    NotYet,
    Unauthenticated,
    Unavailable,
    UsageError,
)
from meshcoord_protocol.limits import MAX_MESSAGE_BYTES
from meshcoord_protocol.version import OURS, Version

TOKEN_HEADER = "authorization"
LEADER_TRAILER, PROTOCOL_TRAILER = "meshcoord-leader", "meshcoord-protocol"
# How long a coordinator may be frozen or cut off before a caller looks for another.
FROZEN_SECONDS = 4.0

Options = Sequence[tuple[str, object]]

COMMON_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Our messages are small and rare. Probing for bandwidth would add a ping to most of them.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.enable_channelz", 0),
)
_CHANNEL_OPTIONS = (
    *COMMON_OPTIONS,
    # A proxy that is set for downloads would capture even 127.0.0.1.
    ("grpc.enable_http_proxy", 0),
    # A new channel must really dial, not inherit the back-off of one that failed.
    ("grpc.use_local_subchannel_pool", 1),
)


class Unreachable(Unavailable):
    """The connection could not be made, or broke."""


class NotLeader(Unavailable):
    """The coordinator stands by. It did nothing with the request."""

    def __init__(self, message: str, leader: Address | None) -> None:
        super().__init__(message)
        self.leader = leader


class NotACoordinator(UsageError):
    """A gRPC server answers at the address, but doesn't have our services."""


def open_channel(api: Any, address: Address, tls: Tls, options: Options, ip: str = "") -> Any:
    """A channel of `api`, which is `grpc` or `grpc.aio`. With an `ip`, the name is only for TLS."""
    target = str(Address(ip, address.port)) if ip else f"dns:///{address}"
    settings = dict((*_CHANNEL_OPTIONS, *options))
    if not tls:
        return api.insecure_channel(target, tuple(settings.items()))
    credentials = grpc.ssl_channel_credentials(*map(tls.pem, ("ca", "key", "cert")))
    settings["grpc.ssl_target_name_override"] = str(address)
    return api.secure_channel(target, credentials, tuple(settings.items()))


def keepalive_options(seconds: float) -> tuple[tuple[str, int], ...]:
    """Break a connection whose peer has been frozen or cut off for at most this long."""
    half_ms = max(1, min(int(seconds * 500), 2**30))
    return (
        ("grpc.keepalive_time_ms", half_ms),
        ("grpc.http2.ping_timeout_ms", half_ms),
        # This is also the socket's TCP_USER_TIMEOUT, so it must come well after the ping's. A
        # connection that the kernel has aborted looks like one that its peer has closed.
        ("grpc.keepalive_timeout_ms", half_ms + 30_000),
        ("grpc.http2.max_pings_without_data", 0),
    )


def bearer(token: str) -> str:
    return f"Bearer {token}"


def status_code(error: Error) -> grpc.StatusCode:
    if isinstance(error, NotLeader):
        return grpc.StatusCode.FAILED_PRECONDITION
    if isinstance(error, Unreachable):
        return grpc.StatusCode.UNAVAILABLE
    if isinstance(error, NotFound):
        return grpc.StatusCode.NOT_FOUND
    if isinstance(error, UsageError):
        return grpc.StatusCode.INVALID_ARGUMENT
    # Not UNAVAILABLE, which gRPC itself uses for a broken connection.
    return grpc.StatusCode.ABORTED


def names_no_protocol(failed: Any) -> bool:
    """Whether a refusal is from a coordinator of protocol 1, which can't say so itself."""
    refusals = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNAUTHENTICATED
    return failed.code() in refusals and all(
        key != PROTOCOL_TRAILER for key, _ in failed.trailing_metadata()
    )


def error_for(failed: Any, address: Address) -> Error:
    """What a failed call means for the caller."""
    code, details = failed.code(), failed.details()
    match code:
        case grpc.StatusCode.FAILED_PRECONDITION:
            hints = [value for key, value in failed.trailing_metadata() if key == LEADER_TRAILER]
            message = f"the coordinator at {address} {details}"
            return NotLeader(message, Address.parse(hints[0]) if hints else None)
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in details:
            return UsageError(
                f"a message is over the limit of {MAX_MESSAGE_BYTES} bytes: {details}."
            )
        case grpc.StatusCode.NOT_FOUND:
            return NotFound(details)
        case grpc.StatusCode.INVALID_ARGUMENT:
            return UsageError(details)
        case grpc.StatusCode.ABORTED:
            return NotYet(details)
        case grpc.StatusCode.UNAUTHENTICATED if names_no_protocol(failed):
            return UsageError(
                f"the coordinator at {address} is {Version()}, but we are {OURS}. Upgrade it."
            )
        case grpc.StatusCode.UNAUTHENTICATED:
            return Unauthenticated(
                f"the coordinator at {address} refused us: {details}.\n{HOW_TO_SHARE}"
            )
        case grpc.StatusCode.UNIMPLEMENTED:
            return NotACoordinator(f"the server at {address} is not a meshcoord coordinator.")
        case grpc.StatusCode.INTERNAL:
            return Unreachable(f"the connection to the coordinator at {address} broke.")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return Unavailable(f"the coordinator at {address} did not answer in time.")
    reason = (details or code.name).rpartition(": ")[2].rstrip("]")
    return Unreachable(f"can't reach a coordinator at {address}: {reason}.")


def with_tls_in_mind(error: Error, address: Address, tls: Tls) -> Error:
    """A refusal in place of the error, if it is TLS that keeps us out. It blocks."""
    why = tls.mismatch_with(address) if isinstance(error, Unreachable) else None
    return UsageError(f"can't use the coordinator at {address}: {why}") if why else error
