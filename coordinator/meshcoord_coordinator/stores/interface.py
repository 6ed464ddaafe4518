"""What the coordinator needs from a store."""

from collections.abc import Mapping
from typing import Protocol

# None deletes the key.
Writes = Mapping[str, bytes | None]


class Store(Protocol):
    """Its str() names it for people."""

    async def load(self) -> dict[str, bytes]:
        """Everything in the store."""

    async def commit(self, writes: Writes) -> None:
        """Make all the writes durable, or none of them and raise Unavailable."""

    async def close(self) -> None: ...
