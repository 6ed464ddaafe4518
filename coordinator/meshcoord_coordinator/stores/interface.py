"""What the coordinator needs from a store."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from meshcoord_protocol.errors import Error

# None deletes the key.
Writes = Mapping[str, bytes | None]
# The right to write. Only the store that gave it knows what its numbers mean.
FencingToken = tuple[int, ...]


@dataclass(frozen=True)
class ElectionState:
    """What a coordinator knows of who leads."""

    # Ours, if we do. It is never the same for two times of leading.
    fencing_token: FencingToken | None = None
    # What another said of itself, if it does.
    leader: str = ""
    # The store can't be reached, so the rest may be out of date.
    trouble: str = ""


class LeadershipLost(Error):
    """The mandate is over, and nothing was written."""


class Store(Protocol):
    """Bytes under keys, changed in atomic commits.

    Its str() names it for people. It raises UsageError if it can never be used.
    """

    def campaign(self, name: str, hear: Callable[[ElectionState], None]) -> None:
        """Seek to lead until closed. `hear` is called in the event loop, at each change."""

    async def load(self) -> dict[str, bytes]:
        """Everything in the store. It writes nothing."""

    async def commit(self, writes: Writes, fencing_token: FencingToken) -> None:
        """Make all the writes durable. After Unavailable, either all of them are or none is."""

    async def close(self) -> None: ...


class SingleWriterStore:
    """The base of stores that only one coordinator can have open, and so need no election."""

    def campaign(self, name: str, hear: Callable[[ElectionState], None]) -> None:
        hear(ElectionState(fencing_token=(1,)))
