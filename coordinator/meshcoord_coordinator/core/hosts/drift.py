"""Hosts that should be running the same thing, and aren't."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from meshcoord_coordinator.placement.topology import natural
from meshcoord_protocol.job import ARGUMENTS_TRAIT, Host
from meshcoord_protocol.text import listed

_MOST_LINES = 16


def drift(hosts: Iterable[Host]) -> list[str]:
    """A line for each field that differs, naming the hosts that differ from the most."""
    kinds: dict[object, list[Host]] = defaultdict(list)
    for host in hosts:
        kinds[host.traits].append(host)
    tables = [({t.name: t.value for t in alike[0].traits}, alike) for alike in kinds.values()]

    lines = []
    for field in sorted({name for table, _ in tables for name in table}):
        sides: dict[str, list[str]] = defaultdict(list)
        for table, alike in tables:
            sides[table.get(field, "unset")] += [host.id for host in alike]
        if len(sides) > 1:
            for names in sides.values():
                names.sort(key=natural)
            usual, *odd = sorted(sides, key=lambda v: (-len(sides[v]), natural(sides[v][0])))
            those = listed([f"{value} on {listed(sides[value])}" for value in odd], "; ")
            verb = "differ" if field == ARGUMENTS_TRAIT else "differs"
            lines.append(f"{field} {verb}: {those}, but {usual} on {listed(sides[usual])}")
    return lines[:_MOST_LINES]
