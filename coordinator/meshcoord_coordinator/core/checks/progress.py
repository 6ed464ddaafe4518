"""How far a job's checks have got. A new coordinator begins again with the unchecked hosts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from meshcoord_coordinator.core.checks.evidence import Evidence
from meshcoord_coordinator.core.checks.rounds import Round
from meshcoord_protocol.agent import Check, CheckResult


@dataclass
class RunningCheck:
    hosts: list[str]
    rounds: Iterator[Round]
    # As their workers would be known.
    addresses: Mapping[str, str]
    addresses_are_doubtful: bool
    ports: dict[str, int] = field(default_factory=dict)
    round: Round = field(default_factory=Round)
    deadline: float = 0.0
    # By host.
    unanswered: dict[str, Check] = field(default_factory=dict)
    results: dict[str, CheckResult] = field(default_factory=dict)


@dataclass
class CheckProgress:
    running: RunningCheck | None = None
    unchecked: set[str] = field(default_factory=set)
    # Of all checks so far, so that a late spare is compared with the others.
    evidence: Evidence | None = None
    rounds_so_far: int = 0
    checks_before_start: int = 0
