"""Whether NCCL has given up on a collective. This uses torch's private API."""

from __future__ import annotations

import contextlib
from typing import Any

import torch


def failure() -> str:
    """The error of any of this process's groups, such as "TIMEOUT". Empty if none has one.

    An aborted collective returns without its data, and the optimizer's step that is queued behind
    it then runs. The watchdog records the error before it aborts, so ask once the device is idle.
    """
    if not torch.distributed.is_available():
        return ""
    c10d: Any = torch.distributed.distributed_c10d
    for group in list(c10d._world.pg_map):
        for device in getattr(group, "_device_types", ()):
            # Gloo raises in the collective instead, and has no such record.
            with contextlib.suppress(AttributeError, RuntimeError):
                if (error := group._get_backend(device).get_error().name) != "SUCCESS":
                    return str(error)
    return ""
