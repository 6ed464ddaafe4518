"""The hosts of the next plan. Survivors keep their slots, so that few ranks move."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Set

from meshcoord_coordinator.placement.packing import hosts_per_block, pack
from meshcoord_coordinator.placement.topology import Tree, domain_of
from meshcoord_protocol.job import Host
from meshcoord_protocol.storage import Plan, Slot


def fill_vacant_slots(
    previous: Plan, hosts: list[Host], size: int, set_aside: Set[str], any_size: bool = False
) -> list[Host]:
    """`size` hosts in rank order, or none if some slot can't be filled.

    A vacant slot goes to a host with as many devices, unless `any_size` lets later ranks shift.
    """
    slots = previous.slots[:size]
    chosen: dict[int, Host] = {}
    unplaced: dict[str, Host] = {}
    for host in hosts:
        index = previous.host_ranks.get(host.id, size)
        if index < size and host.devices == slots[index].devices and _may_take(host, index):
            chosen[index] = host
        else:
            unplaced[host.id] = host
    sound, last_resort = (
        {
            host.id: host
            for host in Tree(unplaced.values()).hosts
            if (host.id in set_aside) is wanted
        }
        for wanted in (False, True)
    )

    for pool in (sound, last_resort):
        chosen |= _closest({i: slot for i, slot in enumerate(slots) if i not in chosen}, pool)
    if size > len(slots):
        wanted = size - len(slots)
        while len(sound) < wanted and last_resort:
            sound.setdefault(name := next(iter(last_resort)), last_resort.pop(name))
        chosen |= dict(enumerate(_newcomers(previous, sound, wanted), start=len(slots)))
    if any_size:
        vacant = [index for index in range(size) if index not in chosen]
        for index, host in zip(vacant, [*sound.values(), *last_resort.values()], strict=False):
            chosen[index] = host
            sound.pop(host.id, None)
    # Last, so that a host that is set aside gives way only to one that no vacant slot needs.
    held_by_set_aside = (i for i in sorted(chosen) if i < len(slots) and chosen[i].id in set_aside)
    chosen |= _closest({index: slots[index] for index in held_by_set_aside}, sound)
    return [chosen[index] for index in range(size)] if len(chosen) == size else []


def _may_take(host: Host, index: int) -> bool:
    return host.node_rank in (None, index)


def _closest(vacancies: dict[int, Slot], pool: dict[str, Host]) -> dict[int, Host]:
    """Take hosts out of the pool. A level is done for all slots before a wider one is for any."""
    found: dict[int, Host] = {}
    deepest = max((slot.topology.count("/") + 1 for slot in vacancies.values()), default=-1)
    for depth in (None, *range(deepest, -1, -1)):
        nearby: dict[Hashable, deque[Host]] = defaultdict(deque)
        for host in pool.values():
            place = _place(host.topology, domain_of(host), depth)
            nearby[host.devices, host.node_rank, place].append(host)
        for index, slot in vacancies.items():
            place = _place(slot.topology, slot.domain, depth)
            candidates = nearby[slot.devices, index, place] or nearby[slot.devices, None, place]
            if candidates and place is not None and index not in found:
                found[index] = pool.pop(candidates.popleft().id)
    return found


def _place(topology: str, domain: str, depth: int | None) -> Hashable:
    """The NVLink domain if there is no depth, or else that many levels of the topology."""
    return (domain or None) if depth is None else tuple(topology.split("/")[:depth])


def _newcomers(previous: Plan, pool: dict[str, Host], wanted: int) -> Iterable[Host]:
    """Take hosts out of the pool for new slots, with the mesh's inner axes kept close."""
    if len(pool) < wanted:
        return []
    blocks = hosts_per_block(previous.mesh.shape, previous.slots[-1].devices)[:-1]
    packed = pack(Tree(list(pool.values())), [*(b for b in blocks if wanted % b == 0), wanted])
    return [pool.pop(host.id) for host in packed]
