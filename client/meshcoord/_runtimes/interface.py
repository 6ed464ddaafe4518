"""What a session needs from a runtime, and how it gets one."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, Protocol

from meshcoord._agreement.sharding_pins import Shardings
from meshcoord._group_options import GroupOptions
from meshcoord._identity import WorkerIdentity
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import GroupReport, Runtime
from meshcoord_protocol.mesh import Mesh

_PACKAGES = {Runtime.TORCH: "torch", Runtime.JAX: "jax", Runtime.XLA: "torch_xla"}


class RuntimeAdapter(Protocol):
    backend: str
    # These two are the runtime's own objects.
    devices: list[Any]
    mesh: Any
    # The mesh's axes with every size known, and where our devices really are on them.
    axes: Mesh
    positions: list[int]
    reports: list[GroupReport]
    shardings: Shardings

    def group(self, axes: Sequence[str]) -> Any: ...

    def new_group(self, ranks: list[int], options: GroupOptions) -> Any: ...

    def new_mesh(self, axes: Mesh, options: GroupOptions) -> Any: ...

    def waiting_for_all(self, call: str) -> AbstractContextManager[None]:
        """Lets ranks that wait for us to make a group see that we never will."""

    def close(self, may_wait: bool) -> None:
        """Without `may_wait`, it does nothing that waits for another rank."""


def start_runtime(identity: WorkerIdentity, options: GroupOptions) -> RuntimeAdapter:
    runtime = identity.runtime
    try:
        module = import_module(f"meshcoord._runtimes.{runtime}.runtime")
    except ModuleNotFoundError as error:
        if error.name not in (_PACKAGES[runtime], "torch", "numpy"):
            raise
        raise UsageError(
            f"runtime {runtime} is not installed: pip install 'meshcoord[{runtime}]'"
        ) from None
    adapter: RuntimeAdapter = module.start(identity, options)
    return adapter
