"""The choice and order of equal hosts that keeps a mesh's inner axes closest.

The devices along the last axis form a block, those along the last two a larger one, and so on.
Each block takes a whole number of the one before. So, from the inside out, find the deepest level
of the tree at which enough blocks can still be made, and make them. An inner axis never gives way
to an outer one, and the last block, the whole job, is the tightest set of hosts.
"""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import accumulate, chain
from operator import mul
from typing import NamedTuple

from meshcoord_coordinator.placement.topology import Path, Tree
from meshcoord_protocol.job import Host


class _Block(NamedTuple):
    # Positions in the tree's order of hosts.
    hosts: tuple[int, ...]
    # The deepest node that holds them all.
    path: Path


def hosts_per_block(shape: tuple[int, ...], devices_per_host: int) -> list[int]:
    """How many hosts each block of the mesh takes, innermost first.

    Blocks that straddle hosts chain them, until the two line up again.
    """
    sizes = accumulate(reversed(shape), mul)
    return [math.lcm(size, devices_per_host) // devices_per_host for size in sizes]


def pack(tree: Tree, block_sizes: list[int]) -> list[Host]:
    """The closest hosts for these blocks, in rank order. There are as many as the last takes."""
    blocks = [_Block((index,), tree.paths[host.id]) for index, host in enumerate(tree.hosts)]
    for size in sorted(set(block_sizes) - {1}):
        blocks = _merge(blocks, size // len(blocks[0].hosts), block_sizes[-1] // size)
    return [tree.hosts[index] for index in min(blocks).hosts]


def _merge(blocks: list[_Block], each: int, needed: int) -> list[_Block]:
    """Join them `each` at a time, going up the tree no further than it takes to make `needed`."""
    merged: list[_Block] = []
    # Blocks that are too few to fill a larger one, kept together by where they were left over.
    left = [[block] for block in blocks]
    for depth in range(max(len(block.path) for block in blocks), -1, -1):
        too_wide = [group for group in left if len(group[0].path) < depth]
        by_node: dict[Path, list[list[_Block]]] = defaultdict(list)
        for group in left:
            if len(group[0].path) >= depth:
                by_node[group[0].path[:depth]].append(group)
        left = too_wide
        for node, groups in by_node.items():
            # Taking the largest groups first touches the fewest racks.
            groups.sort(key=lambda group: (-len(group), group[0].hosts))
            pool = list(chain.from_iterable(groups))
            whole = len(pool) - len(pool) % each
            for start in range(0, whole, each):
                parts = sorted(pool[start : start + each])
                merged.append(_Block(tuple(chain.from_iterable(p.hosts for p in parts)), node))
            if pool[whole:]:
                left.append(pool[whole:])
        if len(merged) >= needed:
            break
    return merged
