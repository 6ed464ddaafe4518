"""Which host fills which slot: a function of the spec, the set of hosts and the previous plan."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from itertools import accumulate, combinations
from operator import mul

from meshcoord_coordinator.placement.packing import hosts_per_block, pack
from meshcoord_coordinator.placement.spares import fill_vacant_slots
from meshcoord_coordinator.placement.topology import Path, Tree, domain_of
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Host, JobSpec
from meshcoord_protocol.mesh import INFERRED, Mesh
from meshcoord_protocol.storage import Plan, Slot
from meshcoord_protocol.text import count


def place(
    spec: JobSpec,
    hosts: Iterable[Host],
    previous: Plan | None = None,
    set_aside: Set[str] = frozenset(),
) -> Plan | None:
    """The largest plan, or None while hosts are missing. Raises UsageError if the mesh doesn't fit.

    `set_aside` hosts are used only where no other would do.
    """
    hosts = list(hosts)
    for size in _sizes(spec, hosts):
        chosen = _fill(replace(spec, nnodes=size, min_nodes=None), hosts, previous, set_aside)
        if not chosen and previous and spec.is_elastic:
            chosen = fill_vacant_slots(previous, hosts, size, set_aside, any_size=True)
        devices = [host.devices for host in chosen]
        if chosen and spec.mesh.fits(sum(devices)):
            slots = tuple(Slot(h.id, h.devices, h.topology, domain_of(h)) for h in chosen)
            return Plan(spec.mesh.resolve(sum(devices)), spec.mode, slots)
        if chosen and not spec.is_elastic:
            raise UsageError(explain_misfit(spec.mesh, devices))
    if not previous and len(hosts) >= spec.nnodes and spec.is_elastic:
        misfit = explain_misfit(spec.mesh, [host.devices for host in hosts[: spec.nnodes]])
        raise UsageError(f"no size in --nnodes {spec.min_nodes}:{spec.nnodes} fits: {misfit}")
    return None


def _sizes(spec: JobSpec, hosts: list[Host]) -> Iterable[int]:
    sizes = range(min(spec.nnodes, len(hosts)), spec.fewest_hosts - 1, -1)
    if spec.is_elastic and len({host.devices for host in hosts}) == 1:
        return (size for size in sizes if spec.mesh.fits(size * hosts[0].devices))
    return sizes


def _fill(
    spec: JobSpec, hosts: list[Host], previous: Plan | None, set_aside: Set[str]
) -> list[Host]:
    on_tpus = any(host.tpu for host in hosts)
    if previous and not on_tpus:
        return fill_vacant_slots(previous, hosts, spec.nnodes, set_aside)

    def choose(pool: list[Host]) -> list[Host]:
        if on_tpus:
            return _whole_slices(Tree(pool).hosts, spec.nnodes, previous)
        return _choose(spec, pool)

    if others := Tree([host for host in hosts if host.id in set_aside]).hosts:
        sound = [host for host in hosts if host.id not in set_aside]
        best = choose(sound + others[: max(0, spec.nnodes - len(sound))])
        if best and spec.mesh.fits(sum(host.devices for host in best)):
            return best
    return choose(hosts)


def could_fit(spec: JobSpec, devices: int) -> bool:
    """Whether a host with this many devices can be part of the job, whatever the others bring."""
    if spec.nnodes == 1:
        return spec.mesh.fits(devices)
    return INFERRED in spec.mesh.shape or devices + spec.nnodes - 1 <= spec.mesh.size


def explain_misfit(mesh: Mesh, devices: Sequence[int]) -> str:
    """Show the arithmetic, and the ways out, for hosts that bring these numbers of devices."""
    total, hosts, each = sum(devices), len(devices), devices[0]
    even = len(set(devices)) == 1
    if even:
        have = f"{count(hosts, 'host')} x {count(each, 'device')}"
    else:
        have = f"{hosts} hosts with {min(devices)} to {max(devices)} devices"

    ways = []
    if even and mesh.size % hosts == 0:
        ways.append(f"use --devices-per-host {mesh.size // hosts}")
    elif even and mesh.size % each == 0:
        ways.append(f"use --nnodes {mesh.size // each}")
    if adapted := _adapted(mesh, total):
        ways.append(f"let one axis adapt: --mesh {adapted}")
    advice = ", or ".join(ways) or "change --mesh, --nnodes or --devices-per-host."
    return f"{mesh.need()}, but {have} give {total}.\n{advice[0].upper()}{advice[1:]}"


def _adapted(mesh: Mesh, devices: int) -> Mesh | None:
    if INFERRED in mesh.shape:
        return None
    candidates = map(mesh.with_inferred, mesh.names)
    return next((candidate for candidate in candidates if candidate.fits(devices)), None)


def _choose(spec: JobSpec, hosts: list[Host]) -> list[Host]:
    """Hosts with a --node-rank take those slots, and the others fill the rest in order."""
    pinned = {h.node_rank: h for h in sorted(hosts, key=lambda h: h.id) if h.node_rank is not None}
    free, needed = [host for host in hosts if host.node_rank is None], spec.nnodes - len(pinned)
    if len(free) < needed:
        return []
    if not pinned:
        return _closest(spec, free)
    others = iter(pack(Tree(free), [needed]) if needed else [])
    return [pinned.get(slot) or next(others) for slot in range(spec.nnodes)]


def _closest(spec: JobSpec, hosts: list[Host]) -> list[Host]:
    tree = Tree(hosts)
    by_size: dict[int, list[Host]] = defaultdict(list)
    for host in tree.hosts:
        by_size[host.devices].append(host)
    if len(by_size) == 1 and spec.mesh.fits(hosts[0].devices * spec.nnodes):
        each = hosts[0].devices
        return pack(tree, hosts_per_block(spec.mesh.resolve(each * spec.nnodes).shape, each))

    tightest = pack(tree, [spec.nnodes])
    candidates = [
        _closest(spec, equals)
        for each, equals in sorted(by_size.items(), reverse=True)
        if len(equals) >= spec.nnodes and spec.mesh.fits(each * spec.nnodes)
    ]
    fits = spec.mesh.fits(sum(host.devices for host in tightest))
    if mixed := tightest if fits else _mix_of_two_sizes(spec, by_size):
        candidates.append(_aligned(mixed, tree, spec.mesh))
    return max(candidates, key=tree.depth_shared_by, default=tightest)


def _mix_of_two_sizes(spec: JobSpec, by_size: dict[int, list[Host]]) -> list[Host]:
    for larger, smaller in combinations(sorted(by_size, reverse=True), 2):
        for some in range(min(len(by_size[larger]), spec.nnodes - 1), 0, -1):
            rest = spec.nnodes - some
            if rest <= len(by_size[smaller]) and spec.mesh.fits(some * larger + rest * smaller):
                return by_size[larger][:some] + by_size[smaller][:rest]
    return []


def _aligned(hosts: list[Host], tree: Tree, mesh: Mesh) -> list[Host]:
    """A host or rack that an inner block doesn't divide throws every later one out of line, so it
    goes last among its siblings."""
    blocks = [size for size in accumulate(reversed(mesh.shape[1:]), mul) if size > 0]
    devices: Counter[Path] = Counter()
    first: dict[Path, int] = {}
    nodes = {
        h.id: [tree.paths[h.id][: depth + 1] for depth in range(len(tree.levels) - 1)]
        for h in hosts
    }
    for position, host in enumerate(hosts):
        for node in nodes[host.id]:
            devices[node] += host.devices
            first.setdefault(node, position)

    def key(host: Host) -> list[tuple[list[bool], int]]:
        return [([devices[n] % size != 0 for size in blocks], first[n]) for n in nodes[host.id]]

    return sorted(hosts, key=key)


def _whole_slices(hosts: Sequence[Host], needed: int, previous: Plan | None) -> list[Host]:
    """A TPU slice works whole or not at all, and its hosts go in the platform's order."""
    slices: dict[tuple[int, str, int], dict[int, Host]] = defaultdict(dict)
    planned = previous.host_ranks if previous else {}
    for host in sorted(hosts, key=lambda host: host.id not in planned):
        if tpu := host.tpu:
            slices[tpu.slice_index, tpu.slice, tpu.hosts].setdefault(tpu.worker_id, host)
    chosen: dict[int, list[Host]] = {}
    for (index, _, size), members in slices.items():
        if sorted(members) == list(range(size)):
            chosen.setdefault(index, [members[worker_id] for worker_id in range(size)])
    in_order = [host for index in sorted(chosen) for host in chosen[index]]
    return in_order if len(in_order) == needed else []
