"""Where a coordinator keeps its jobs: bytes under keys, to which `schema` gives meaning."""

import os
from pathlib import Path

from meshcoord_coordinator.stores.interface import Store
from meshcoord_coordinator.stores.memory import MemoryStore
from meshcoord_coordinator.stores.sqlite import SqliteStore
from meshcoord_protocol.errors import UsageError


def open_store(url: str | None) -> Store:
    """The store that `--store` names."""
    if url is None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return SqliteStore(Path(state, "meshcoord", "coordinator.db"))
    if url == "memory":
        return MemoryStore()
    scheme, _, path = url.partition(":")
    if scheme == "sqlite" and path:
        return SqliteStore(Path(os.path.abspath(os.path.expanduser(path.removeprefix("//")))))
    raise UsageError(f"can't read --store {url!r}. Use sqlite:PATH or memory.")
