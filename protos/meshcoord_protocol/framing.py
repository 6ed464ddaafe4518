"""Length-prefixed messages, as workers and their agent exchange them."""

from meshcoord_protocol import codec
from meshcoord_protocol.errors import UsageError

HEADER_BYTES = 4
# Only trusted peers get this far. A snapshot's messages take some 11 bytes for each tensor.
MOST_BYTES = 2**30


def frame(value: object) -> bytes:
    body = codec.to_bytes(value)
    return len(body).to_bytes(HEADER_BYTES, "big") + body


def body_length(header: bytes) -> int:
    length = int.from_bytes(header, "big")
    if length > MOST_BYTES:
        raise UsageError(f"a message has {length} bytes; the limit is {MOST_BYTES}.")
    return length
