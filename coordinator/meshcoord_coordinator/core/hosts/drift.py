"""Hosts that should be running the same thing, and aren't."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from meshcoord_coordinator.placement.topology import natural
from meshcoord_protocol.job import ARGUMENTS_TRAIT, HASH_MARK, SCRIPT_NAME_TRAIT, Host, Trait
from meshcoord_protocol.text import folded, listed, one_line

_MOST_LINES = 16


class _Side(NamedTuple):
    """The hosts that have one value."""

    value: str | None
    hosts: list[str]


def drift(hosts: Collection[Host]) -> list[str]:
    """A line for each field that differs, naming the hosts that differ from the most."""
    lines = []
    for field, sides in _differences(hosts, lambda host: host.traits):
        if field == SCRIPT_NAME_TRAIT:  # Only its contents matter.
            continue
        if field != ARGUMENTS_TRAIT:
            lines.append(_line(field, sides))
        elif named := _differing_arguments(hosts):
            lines += named
        else:
            lines.append(f"the arguments differ {_between(sides)}")
    return lines[:_MOST_LINES]


def clock_warnings(hosts: Iterable[Host]) -> list[str]:
    by_minutes: dict[int, list[str]] = defaultdict(list)
    for host in hosts:
        if host.clock_ahead:
            by_minutes[host.clock_ahead].append(host.id)
    return [
        f"the clock on {folded(names)} is {abs(minutes)} min "
        f"{'ahead of' if minutes > 0 else 'behind'} the coordinator's. Times in logs and on files "
        "won't line up"
        for minutes, names in sorted(by_minutes.items())[:_MOST_LINES]
    ]


def _differing_arguments(hosts: Collection[Host]) -> list[str]:
    """There are no lines if only their order differs."""
    differences = _differences(hosts, lambda host: host.arguments)
    return [_line(f"the script's {one_line(name)}", sides) for name, sides in differences]


def _differences(
    hosts: Iterable[Host], traits_of: Callable[[Host], tuple[Trait, ...]]
) -> Iterator[tuple[str, list[_Side]]]:
    """Each field that differs, with its sides. The largest is the last."""
    kinds: dict[tuple[Trait, ...], list[str]] = defaultdict(list)
    for host in hosts:
        kinds[traits_of(host)].append(host.id)
    tables = [({t.name: t.value for t in traits}, names) for traits, names in kinds.items()]
    for field in sorted({name for table, _ in tables for name in table}):
        by_value: dict[str | None, list[str]] = defaultdict(list)
        for table, names in tables:
            by_value[table.get(field)] += names
        if len(by_value) > 1:
            sides = [_Side(value, sorted(names, key=natural)) for value, names in by_value.items()]
            usual, *odd = sorted(sides, key=lambda side: (-len(side.hosts), natural(side.hosts[0])))
            yield field, [*odd, usual]


def _line(field: str, sides: list[_Side]) -> str:
    *odd, usual = sides
    if not any(side.value.startswith(HASH_MARK) for side in sides if side.value):
        those = listed([f"{side.value or 'none'} on {listed(side.hosts)}" for side in odd], "; ")
        return f"{field} differs: {those}, but {usual.value or 'none'} on {listed(usual.hosts)}"
    if len(sides) == 2 and None in (odd[0].value, usual.value):
        given, lacking = (listed(s.hosts) for s in sorted(sides, key=lambda s: s.value is None))
        return f"{field} differs: it is set on {given}, but not on {lacking}"
    return f"{field} differs {_between(sides)}"


def _between(sides: list[_Side]) -> str:
    *odd, usual = (listed(side.hosts) for side in sides)
    return f"between {listed(odd, '; ')} and {usual}"
