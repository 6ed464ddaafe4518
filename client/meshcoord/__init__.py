"""The training script's side of meshcoord.

with meshcoord.init() as session:
    model = fully_shard(model, mesh=session.mesh["dp"])
"""

from importlib import import_module
from typing import TYPE_CHECKING

from meshcoord_protocol.errors import (
    BarrierTimeout,
    DecisionFailed,
    Disagreement,
    Error,
    NotFound,
    ShardingMismatch,
    Unauthenticated,
    Unavailable,
    UsageError,
    WorkerFailed,
)

__all__ = [
    "BarrierTimeout",
    "Client",
    "DecisionFailed",
    "Disagreement",
    "Error",
    "NotFound",
    "Session",
    "ShardingMismatch",
    "Unauthenticated",
    "Unavailable",
    "UsageError",
    "WorkerFailed",
    "init",
    "launch",
]

if TYPE_CHECKING:
    from meshcoord.client import Client
    from meshcoord.launching import launch
    from meshcoord.session import Session, init
else:
    # Loaded on first use: a worker must never import gRPC, and an operator needs no session.
    _HOMES = {"Client": "client", "Session": "session", "init": "session", "launch": "launching"}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
