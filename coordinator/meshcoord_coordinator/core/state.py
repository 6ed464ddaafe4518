"""A job's state, grouped by how long each part lasts."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from meshcoord_coordinator.core.barrier import Barrier
from meshcoord_coordinator.core.failures.stack_requests import StackRequest
from meshcoord_coordinator.core.host_progress import HostProgress
from meshcoord_protocol.job import Host, Phase
from meshcoord_protocol.storage import Plan, Record

# A host that has caused this many of the job's recent failures is set aside.
_FAILURES_TO_SET_ASIDE = 2


@dataclass
class Contact:
    """What this coordinator has seen of the hosts' streams."""

    # When each host whose stream is broken will be lost, soonest first.
    absent: OrderedDict[str, float] = field(default_factory=OrderedDict)
    # Those of them that closed the stream themselves. Their agents are likely dead.
    hung_up: set[str] = field(default_factory=set)
    # Who last claimed each --node-rank. They may have gone since.
    node_ranks: dict[int, str] = field(default_factory=dict)


class WaitingFor(Enum):
    """Why a job has no plan to start."""

    MORE_HOSTS = auto()
    # Hosts for the slots of those that have gone.
    REPLACEMENTS = auto()
    # There are enough, but more may be about to join.
    LAST_CALL = auto()
    # An elastic job has enough hosts, but its mesh fits no number of them.
    SIZE_THAT_FITS = auto()
    WHOLE_TPU_SLICES = auto()


@dataclass
class Gathering:
    """The wait for the next plan's hosts."""

    waiting_for: WaitingFor = WaitingFor.MORE_HOSTS
    give_up_at: float | None = None
    # When to tell the waiting hosts who else has joined.
    announce_at: float | None = None
    # While hosts keep joining: when the first did, and when we stop waiting for another.
    first_join_at: float = 0.0
    last_call_ends: float | None = None


@dataclass(frozen=True)
class PlanFacts:
    """What follows from the plan and its hosts, worked out once for all hosts' orders."""

    # The IP at which other machines reach the coordinator's; empty if the plan has no others.
    outside_address: str = ""
    # Why some host can't run in per-device mode.
    not_per_device: str = ""
    # For each host, how many ranks of other roles come before it, and how many there are in all.
    other_roles: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    is_strict: bool = False


@dataclass
class HangCheck:
    """The look into whether stalled workers hang."""

    # The latest request for stacks, which may also be an operator's.
    stack_request: StackRequest | None = None
    # Its answers are to be judged, since workers had stalled.
    suspects_hang: bool = False
    # When to look again at stalled workers that were let off, and whether a debugger was why.
    recheck_at: float | None = None
    saw_debugger: bool = False


@dataclass
class Job:
    """One run of a job. It is updated in place, so one host's update costs the same at any size."""

    host_timeout: float

    # Stored, so these outlast the coordinator.
    record: Record
    plan: Plan | None = None
    hosts: dict[str, Host] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)

    # For one generation. `derived.derive` makes these from what is stored.
    facts: PlanFacts = field(default_factory=PlanFacts)
    host_progress: HostProgress = field(default_factory=HostProgress)
    barrier: Barrier = field(default_factory=Barrier)

    # This coordinator's own observations and timers. A new one begins without them.
    contact: Contact = field(default_factory=Contact)
    gathering: Gathering = field(default_factory=Gathering)
    hang_check: HangCheck = field(default_factory=HangCheck)
    # When the current part of a restart began, for the verdict's timings.
    timed_since: float | None = None

    @property
    def deadline(self) -> float | None:
        """When the job next needs a Tick."""
        stack_request = self.hang_check.stack_request
        times = (
            next(iter(self.contact.absent.values()), None),
            self.gathering.give_up_at,
            self.gathering.announce_at,
            self.gathering.last_call_ends,
            self.hang_check.recheck_at,
            stack_request.deadline if stack_request else None,
        )
        return min((time for time in times if time is not None), default=None)

    def is_member(self, host: Host) -> bool:
        """Whether this very agent has been admitted, and hasn't gone since."""
        return host.id in self.hosts and self.hosts[host.id].agent_id == host.agent_id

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
        if times >= _FAILURES_TO_SET_ASIDE:
            return f"it was the cause of {times} recent failures"
        return ""
