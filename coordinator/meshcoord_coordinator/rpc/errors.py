"""Our errors, as the status of a gRPC call."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from meshcoord_common.rpc.transport import LEADER_TRAILER, PROTOCOL_TRAILER, NotLeader, status_code
from meshcoord_protocol.errors import Error
from meshcoord_protocol.version import OURS

Context = Any
TRAILERS = ((PROTOCOL_TRAILER, str(OURS.protocol)),)

# gRPC drops a status that doesn't fit its limit on headers.
_MOST_CHARACTERS = 2000


@contextlib.asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Error as error:
        leader = error.leader if isinstance(error, NotLeader) else None
        trailers = (*TRAILERS, (LEADER_TRAILER, str(leader))) if leader else TRAILERS
        await context.abort(status_code(error), str(error)[:_MOST_CHARACTERS], trailers)
