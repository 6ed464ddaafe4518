"""Who tests what in each round of a check. Later rounds depend on what earlier ones have shown."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meshcoord_coordinator.core.checks.evidence import Evidence, Pair

EVERY_PAIR_UP_TO = 16
# A busy moment looks like a fault, so nothing is blamed on one measurement.
_TRIES = 3


@dataclass(frozen=True)
class Round:
    loading: Sequence[str] = ()
    multiplying: Sequence[str] = ()
    pairs: Sequence[Pair] = ()


def rounds(hosts: Sequence[str], evidence: Evidence, has_tests: bool) -> Iterator[Round]:
    """Take each only once the one before is in the evidence."""

    def usable() -> list[str]:
        return [host for host in hosts if host not in evidence.errors]

    yield Round(loading=hosts)
    if not has_tests:
        return
    yield Round(multiplying=usable())
    for pairs in pairings(usable()):
        yield Round(pairs=[pair for pair in pairs if evidence.errors.keys().isdisjoint(pair)])
    for _ in range(_TRIES - 1):
        slow = evidence.slow_hosts()
        yield Round(multiplying=[host for host in usable() if host in slow])
    for _ in range(2 * _TRIES + 2 * len(hosts).bit_length()):
        if not (pairs := _to_try_again(evidence, set(usable()))):
            return
        yield Round(pairs=pairs)


def pairings(hosts: Sequence[str]) -> Iterator[list[Pair]]:
    """Rounds of a round-robin tournament: all of them for a few hosts, and log2(hosts) for many."""
    circle = len(hosts) - 1 + len(hosts) % 2
    wanted = circle if len(hosts) <= EVERY_PAIR_UP_TO else math.ceil(math.log2(len(hosts)))
    # Steps that double, so that the pairs tie all hosts together, near and far.
    turns = range(circle) if wanted == circle else (2**step - 1 for step in range(wanted))
    for turn in turns:
        pairs = [((turn + k) % circle, (turn - k) % circle) for k in range(1, circle // 2 + 1)]
        # The host whose turn it is meets the last one, or has a rest.
        pairs += [(turn % circle, circle)] if circle < len(hosts) else []
        yield [(hosts[min(pair)], hosts[max(pair)]) for pair in pairs]


def _to_try_again(evidence: Evidence, usable: set[str]) -> list[Pair]:
    """Doubtful links that share no host. A host that no peer can reach is in no doubt."""
    bad_hosts, pairs = evidence.findings().hosts, []
    for pair in sorted(evidence.bad_links(), key=lambda pair: evidence.links[pair].tries):
        link = evidence.links[pair]
        is_settled = link.tries >= _TRIES
        if link.error:
            is_settled = link.tries > 1 or not bad_hosts.keys().isdisjoint(pair)
        if usable.issuperset(pair) and not is_settled:
            usable.difference_update(pair)
            pairs.append(pair)
    return pairs
