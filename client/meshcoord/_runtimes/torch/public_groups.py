"""Groups from torch's public calls alone, for a version whose private ones don't fit."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist

# How many groups this process has made here.
_made = 0


def make(
    store: dist.Store, ranks: list[int], name: str, timeout: timedelta, **options: Any
) -> dist.ProcessGroup:
    """Only the members call this.

    torch names such a group by how many each member has made. So those that have made fewer first
    catch up, with groups of their own.
    """
    global _made
    counts: Any = dist.PrefixStore(f"{name}.counts", store)
    counts.append("all", f"{_made} ")
    if counts.add("arrived", 1) == len(ranks):
        counts.set("complete", "")
    counts.wait(["complete"], timeout)
    most = max(map(int, counts.get("all").split()))
    for _ in range(most - _made):
        dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
    _made = most + 1
    group: dist.ProcessGroup = dist.new_group(
        ranks, timeout, use_local_synchronization=True, **options
    )
    return group
