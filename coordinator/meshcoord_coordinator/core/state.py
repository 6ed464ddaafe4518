"""A job's state, what can happen to it, and what comes of that."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field

from meshcoord_coordinator.core.barrier import Barrier
from meshcoord_coordinator.core.failures.stack_requests import StackRequest
from meshcoord_coordinator.core.host_progress import HostProgress
from meshcoord_protocol.agent import Order
from meshcoord_protocol.job import Host, Phase
from meshcoord_protocol.storage import Plan, Record

_STRIKES = 2


@dataclass
class Job:
    """Updated in place, so that one host's news costs the same in a job of any size."""

    host_timeout: float

    # Stored.
    record: Record
    plan: Plan | None = None
    hosts: dict[str, Host] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)

    # Rebuilt by a new coordinator.
    host_progress: HostProgress = field(default_factory=HostProgress)
    barrier: Barrier = field(default_factory=Barrier)
    # When each host whose stream is broken will be lost, soonest first.
    absent: OrderedDict[str, float] = field(default_factory=OrderedDict)
    # Those of them whose stream the other end closed in this term. Their agents are likely dead.
    hung_up: set[str] = field(default_factory=set)
    give_up_at: float | None = None
    # While hosts keep joining: when the first did, and when we stop waiting for another.
    gathering_since: float = 0.0
    gather_until: float | None = None
    stack_request: StackRequest | None = None
    # The open inquiry was begun because workers had stalled.
    suspects_hang: bool = False
    # When to look again at stalled workers that were let off, and whether a debugger was why.
    recheck_at: float | None = None
    saw_debugger: bool = False
    # When the current part of a restart began.
    lap_began: float | None = None
    announce_at: float | None = None
    # The IP at which other machines reach the coordinator's; empty if the plan has no others.
    outside_address: str = ""
    # Why some host of the plan can't run in per-device mode.
    not_per_device: str = ""
    # For each host, how many ranks of other roles come before it, and how many there are in all.
    other_roles: dict[str, tuple[int, int]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # Some host of the plan has --strict.
    is_strict: bool = False
    # Who last claimed each --node-rank. They may have gone since.
    node_ranks: dict[int, str] = field(default_factory=dict)

    @property
    def deadline(self) -> float | None:
        """When the job next needs a Tick."""
        times = (
            next(iter(self.absent.values()), None),
            self.give_up_at,
            self.announce_at,
            self.gather_until,
            self.recheck_at,
            self.stack_request.deadline if self.stack_request else None,
        )
        return min((time for time in times if time is not None), default=None)

    def is_active(self, host: str) -> bool:
        """Whether the host has a part in the current generation."""
        return (
            self.plan is not None
            and self.record.phase is not Phase.WAITING
            and host in self.plan.host_ranks
            and host in self.hosts
            and host not in self.record.retired
        )

    def why_set_aside(self, host: Host) -> str:
        """Why the host should be used only if no other will do; empty if it is sound."""
        for accelerator in host.accelerators:
            if accelerator.fault:
                return f"its device {accelerator.index} is unhealthy: {accelerator.fault}"
        times = self.record.blamed.count(host.id)
        return f"it was the cause of {times} recent failures" if times >= _STRIKES else ""


@dataclass(frozen=True)
class PendingEvent:
    """An event, before it is given a time and a number."""

    generation: int
    kind: str
    message: str


@dataclass
class Change:
    """What to commit, and what to send once that is done."""

    record: Record | None = None
    plan: Plan | None = None
    hosts: dict[str, Host | None] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)
    notes: list[PendingEvent] = field(default_factory=list)
    orders: list[tuple[str, Order]] = field(default_factory=list)
    # More like it are coming, and nothing waits for this one alone.
    can_wait: bool = False
