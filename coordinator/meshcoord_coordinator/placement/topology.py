"""Where hosts are, as a tree: the cluster, its zones and racks, then NVLink domains or slices."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property
from itertools import takewhile

from meshcoord_protocol.job import Host

# From the widest level down to the host's own id. All paths of one tree have one length.
Path = tuple[str, ...]


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts node7 before node66."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


class Tree:
    def __init__(self, hosts: Collection[Host]) -> None:
        places = {host.id: tuple(filter(None, host.topology.split("/"))) for host in hosts}
        domains = {host.id: domain_of(host) for host in hosts}
        depth = max(map(len, places.values()), default=0)
        # A domain is closer than a rack even if it spans two, so it is kept in one.
        homes: dict[str, Path] = {}
        for name, domain in domains.items():
            if domain:
                homes[domain] = min(homes.get(domain, places[name]), places[name])

        self.paths: dict[str, Path] = {}
        for name, domain in domains.items():
            place = homes[domain] if domain else places[name]
            # A host in no domain is a domain of its own.
            inner = (domain or name, name) if homes else (name,)
            self.paths[name] = (*place, *[""] * (depth - len(place)), *inner)

        between = [f"level-{number} switch" for number in range(depth - 1, 1, -1)]
        outer = ["zone", *between, "rack"][-depth:] if depth else []
        kind = "slice" if any(host.tpu for host in hosts) else "NVLink domain"
        # What hosts share if their paths agree in the first N parts.
        self.levels = ["cluster", *outer, *([kind] if homes else []), "host"]

        self._members = hosts
        self._depth = depth

    @cached_property
    def hosts(self) -> list[Host]:
        """The hosts by place, then by name. Domains have random names, so they go by first host."""
        paths, depth = self.paths, self._depth
        places = sorted({path[:depth] for path in paths.values()}, key=lambda p: [*map(natural, p)])
        position = {place: index for index, place in enumerate(places)}
        hosts = sorted(self._members, key=lambda h: (position[paths[h.id][:depth]], natural(h.id)))
        first_in: dict[Path, int] = {}
        for index, host in enumerate(hosts):
            first_in.setdefault(paths[host.id][: depth + 1], index)
        return sorted(hosts, key=lambda host: first_in[paths[host.id][: depth + 1]])

    def depth_shared_by(self, hosts: Collection[Host]) -> int:
        levels = zip(*(self.paths[host.id] for host in hosts), strict=True)
        return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def domain_of(host: Host) -> str:
    """The host's TPU slice or NVLink domain. It is empty if it has neither."""
    if host.tpu:
        return host.tpu.slice
    return host.accelerators[0].domain if host.accelerators else ""
