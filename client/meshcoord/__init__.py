"""The training script's side of meshcoord.

with meshcoord.init() as session:
    model = fully_shard(model, mesh=session.mesh["dp"])

The names in `__all__` are all of meshcoord's public Python API.
"""

import importlib as _importlib
import typing as _typing

from meshcoord_protocol.errors import (
    BarrierTimeout,
    DecisionFailed,
    Disagreement,
    Error,
    NotFound,
    ShardingMismatch,
    SnapshotMismatch,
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
    "Snapshot",
    "SnapshotMismatch",
    "Unauthenticated",
    "Unavailable",
    "UsageError",
    "WorkerFailed",
    "init",
    "launch",
    "lightning_callback",
    "load_snapshot",
    "trainer_callback",
]

for _name in set(__all__) & set(globals()):
    globals()[_name].__module__ = __name__  # As tracebacks and pickles should name our errors.

if _typing.TYPE_CHECKING:
    from meshcoord._launch.launch import launch
    from meshcoord._loops.lightning_callback import lightning_callback
    from meshcoord._loops.trainer_callback import trainer_callback
    from meshcoord._operator.client import Client
    from meshcoord._session import Session, init
    from meshcoord._snapshots.on_disk import load_snapshot
    from meshcoord._snapshots.snapshot import Snapshot
else:
    # Loaded on first use: a worker must never import gRPC, and an operator needs no session.
    _HOMES = {
        "Client": "_operator.client",
        "Session": "_session",
        "Snapshot": "_snapshots.snapshot",
        "init": "_session",
        "launch": "_launch.launch",
        "lightning_callback": "_loops.lightning_callback",
        "load_snapshot": "_snapshots.on_disk",
        "trainer_callback": "_loops.trainer_callback",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
