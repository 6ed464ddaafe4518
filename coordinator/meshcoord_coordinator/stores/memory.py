"""A store that ends with its process."""

from meshcoord_coordinator.stores.interface import FencingToken, SingleWriterStore, Writes


class MemoryStore(SingleWriterStore):
    def __init__(self) -> None:
        self._entries: dict[str, bytes] = {}

    def __str__(self) -> str:
        return "memory"

    async def load(self) -> dict[str, bytes]:
        return dict(self._entries)

    async def commit(self, writes: Writes, fencing_token: FencingToken) -> None:
        for key, value in writes.items():
            if value is None:
                self._entries.pop(key, None)
            else:
                self._entries[key] = value

    async def close(self) -> None:
        pass
