"""How many snapshots go by from one that is copied to the next."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from statistics import median

from meshcoord_protocol.limits import MAX_STRIDE

# The stride follows the median of this many copies. The first two go to new memory, and are slow.
COPIES_TIMED = 5
# The stride is lowered only if copies would then take at most this share of their time.
_MARGIN = 0.8


def stride_for(
    seconds: Iterable[Collection[float]], interval: float, stride: int, lead: int = 0
) -> int:
    """The power of two at which each copy would end before the next is due.

    `seconds` has the times of the latest copies to each peer. The stride must also span `lead`, the
    snapshots by which this host and another are apart, or they would come to hold none in common.
    """
    timed = [median(each) for each in seconds if len(each) == COPIES_TIMED]
    per_copy = max(timed) / interval if timed and interval else stride
    while stride < min(max(per_copy, lead), MAX_STRIDE):
        stride *= 2
    while stride > 1 and max(per_copy / _MARGIN, lead) <= stride // 2:
        stride //= 2
    return stride
