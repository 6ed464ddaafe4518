"""Where one snapshot's bytes are read from."""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from meshcoord._agent_link import AgentLink
from meshcoord._snapshots.errors import Unreadable
from meshcoord_protocol.memory import huge_pages
from meshcoord_protocol.snapshots import Blocks, Fetch, Fetched, PartId

# The first byte, and the one after the last.
Span = tuple[int, int]


@dataclass(eq=False)
class SavedRank:
    """What one rank wrote."""

    host_rank: int
    local_rank: int
    # How many ranks its host had.
    ranks: int
    blocks: Blocks
    index: dict[str, Any]
    view: memoryview | None = None

    @cached_property
    def starts_by_key(self) -> dict[int, int]:
        return {place["key"]: place["start"] for place in self.index["places"] if "start" in place}


class SnapshotSource(Protocol):
    """Both methods raise Unreadable."""

    hosts: int

    def rank(self, host_rank: int, local_rank: int) -> SavedRank | None:
        """None if that host had fewer ranks."""

    def read(self, rank: SavedRank, spans: Sequence[Span]) -> memoryview:
        """The rank's buffer, of which these bytes have been verified."""


class AgentSource:
    """A snapshot in agents' memory, which this worker's own agent fetches."""

    def __init__(self, agent: AgentLink, first: PartId) -> None:
        self.hosts = first.hosts
        self._agent = agent
        self._first = first

    def rank(self, host_rank: int, local_rank: int) -> SavedRank | None:
        request = Fetch(replace(self._first, host_rank=host_rank), local_rank)
        with self._agent.asking(request) as (reply, fd):
            fetched = _checked(reply, fd)
            if not (blocks := fetched.blocks) or fd is None:
                return None
            index = json.loads(os.pread(fd, blocks.sizes[-1], fetched.offset + blocks.starts[-2]))
        return SavedRank(host_rank, local_rank, fetched.ranks, blocks, index)

    def read(self, rank: SavedRank, spans: Sequence[Span]) -> memoryview:
        part, (starts, ends) = (
            replace(self._first, host_rank=rank.host_rank),
            zip(*spans, strict=True),
        )
        with self._agent.asking(Fetch(part, rank.local_rank, starts, ends)) as (reply, fd):
            offset = _checked(reply, fd).offset
            assert fd is not None
            try:
                size = rank.blocks.end
                return huge_pages.map_file(fd, mmap.MAP_SHARED, offset, size, mmap.PROT_READ)
            except OSError as error:
                why = f"a worker can't map it: {error.strerror}. See `ulimit -v`"
                raise Unreadable(why) from None


def _checked(reply: object, fd: int | None) -> Fetched:
    assert isinstance(reply, Fetched)
    if reply.refusal:
        raise Unreadable(reply.refusal)
    if reply.blocks and fd is None:
        raise Unreadable("a worker has too many open files. See `ulimit -n`")
    return reply
