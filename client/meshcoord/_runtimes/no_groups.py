"""What JAX and PyTorch/XLA share: the compiler makes their collectives, so they have no groups."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from meshcoord._group_options import GroupOptions
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.mesh import Mesh


class WithoutGroups:
    def group(self, axes: Sequence[str]) -> NoReturn:
        raise UsageError("process groups are torch's. Here, name an axis of session.mesh instead.")

    def new_group(self, ranks: list[int], options: GroupOptions) -> NoReturn:
        self.group(())

    def waiting_for_all(self, call: str) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self, may_wait: bool) -> None:
        """The runtime can't be started twice in one process, so it stays up for the next init()."""


def refuse_torchs_options(options: GroupOptions, mesh: Mesh) -> None:
    if options.backend or any(options.wants_split([axis]) for axis in mesh.names):
        raise UsageError("backend= and split= are for torch. This runtime makes its own groups.")
