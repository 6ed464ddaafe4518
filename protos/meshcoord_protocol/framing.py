"""Length-prefixed messages, as workers and their agent exchange them."""

from meshcoord_protocol import codec
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_MESSAGE_BYTES

HEADER_BYTES = 4


def frame(value: object) -> bytes:
    body = codec.to_bytes(value)
    return len(body).to_bytes(HEADER_BYTES, "big") + body


def body_length(header: bytes) -> int:
    length = int.from_bytes(header, "big")
    if length > MAX_MESSAGE_BYTES:
        raise UsageError(f"a message has {length} bytes; the limit is {MAX_MESSAGE_BYTES}.")
    return length
