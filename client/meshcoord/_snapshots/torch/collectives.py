"""Whether NCCL has given up on a collective. This uses torch's private API."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from meshcoord_hooks.features import Feature

_FEATURE = Feature("leaving out snapshots that follow an aborted collective")


def failure() -> str:
    """The error of any of this process's groups, such as "TIMEOUT". Empty if none has one.

    An aborted collective returns without its data, and the optimizer's step that is queued behind
    it then runs. The watchdog records the error before it aborts, so ask once the device is idle.
    """
    with _FEATURE:
        c10d: Any = torch.distributed.is_available() and torch.distributed.distributed_c10d
        for group in list(c10d._world.pg_map) if c10d else ():
            for backend in map(group._get_backend, group._device_types):
                # Gloo raises in the collective instead, and has no such record.
                with contextlib.suppress(RuntimeError):
                    get_error = backend.get_error if "nccl" in backend.name() else None
                    if get_error and (error := get_error().name) != "SUCCESS":
                        return str(error)
    return ""
