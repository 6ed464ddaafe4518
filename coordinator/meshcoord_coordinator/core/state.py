"""A job's state, grouped by how long each part lasts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf

from meshcoord_coordinator.core.barrier import Barrier
from meshcoord_coordinator.core.checks.progress import CheckProgress
from meshcoord_coordinator.core.host_progress import HostProgress
from meshcoord_coordinator.core.hosts.contact import Contact
from meshcoord_coordinator.core.snapshots.inventory import Disk, Inventory
from meshcoord_coordinator.core.stalls.diagnosis import Stall
from meshcoord_coordinator.core.stalls.stack_requests import StackRequest
from meshcoord_coordinator.core.stalls.stragglers import StragglerCheck
from meshcoord_protocol.job import Assignment, Host, Phase
from meshcoord_protocol.stalls import Stuck
from meshcoord_protocol.storage import Plan, Record


class WaitingFor(Enum):
    """Why a job has no plan to start."""

    MORE_HOSTS = auto()
    # Hosts for the slots of those that have gone.
    REPLACEMENTS = auto()
    # There are enough, but more may be about to join.
    LAST_CALL = auto()
    # There are enough, but some share a machine, and a scheduler has started others.
    OTHER_MACHINES = auto()
    # An elastic job has enough hosts, but its mesh fits no number of them.
    SIZE_THAT_FITS = auto()
    WHOLE_TPU_SLICES = auto()
    # There are enough, and they are being checked.
    CHECK = auto()
    # Generations have failed in a row without progress.
    BACKOFF = auto()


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
    # When the pause before a restart ends.
    backoff_ends: float | None = None
    # As in LaunchHints, and when to tell a host that is still alone.
    scheduled: tuple[str, ...] = ()
    if_alone: str = ""
    advise_at: float | None = None
    # The text of each Clue, by what it is about.
    clues: dict[str, str] = field(default_factory=dict)
    # The hosts that had the ranks have all gone, and others have begun to come.
    is_relaunch: bool = False


@dataclass
class CatchUp:
    """What agents have told of a generation that the store doesn't know."""

    generation: int
    deadline: float
    # Each host's id and assignment, by host rank.
    claims: dict[int, tuple[str, Assignment]] = field(default_factory=dict)


@dataclass(frozen=True)
class PlanFacts:
    """What follows from the plan and its hosts, worked out once for all hosts' orders."""

    # Everything that the other fields depend on. Most restarts change none of it.
    basis: object = field(default=None, compare=False)
    # The IP by which the others know each host that reached us over loopback.
    outside_addresses: Mapping[str, str] = field(default_factory=dict)
    addresses_are_doubtful: bool = False
    # The first host on each machine, and two hosts that share one.
    machines: Mapping[str, str] = field(default_factory=dict)
    sharing: tuple[str, ...] = ()
    # Why some host can't run in per-device mode.
    not_per_device: str = ""
    # For each host, how many ranks of other roles come before it, and how many there are in all.
    other_roles: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass
class HangCheck:
    """The look into whether stalled workers hang."""

    # The latest request for stacks, which may also be an operator's.
    stack_request: StackRequest | None = None
    # Its answers are to be judged, since workers were quiet.
    is_looking: bool = False
    # When we last looked, when we will next, and from when a look may lead to a report or an end.
    looked_at: float = -inf
    look_at: float | None = None
    acts_at: float = inf
    # What the last look found, and when the workers moved on from that.
    stall: Stall | None = None
    stall_ended_at: float = inf
    # A deadlock's waiters and culprits, and when it was first seen.
    deadlock: tuple[object, float] | None = None
    # What has been reported, and when that began.
    stuck: Stuck | None = None
    stuck_since: float = 0.0
    # A worker's own timeout is ending the generation.
    timed_out: bool = False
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
    stragglers: StragglerCheck = field(default_factory=StragglerCheck)
    snapshots: Inventory = field(default_factory=Inventory)
    disk: Disk = field(default_factory=Disk)
    checks: CheckProgress = field(default_factory=CheckProgress)
    catch_up: CatchUp | None = None
    # Until when an elastic job would rather be smaller than use each of these hosts.
    kept_out: dict[str, float] = field(default_factory=dict)
    # When the current part of a restart began, for the verdict's timings.
    timed_since: float | None = None
    has_warned_of_sharing: bool = False

    @property
    def deadline(self) -> float | None:
        """When the job next needs a Tick."""
        if self.catch_up:
            return self.catch_up.deadline
        if self.disk.outcome:
            return None  # Each writer has a time limit of its own.
        stack_request = self.hang_check.stack_request
        times = (
            self.contact.deadline,
            *self.kept_out.values(),
            self.gathering.backoff_ends,
            self.gathering.give_up_at if self.record.phase is Phase.WAITING else None,
            self.gathering.announce_at,
            self.gathering.advise_at,
            self.gathering.last_call_ends,
            self.hang_check.recheck_at,
            # No look begins until the last has ended.
            (stack_request and stack_request.deadline) or self.hang_check.look_at,
            self.stragglers.deadline,
            self.host_progress.non_finite_due,
            self.snapshots.review_at,
            self.checks.running.deadline if self.checks.running else None,
        )
        return min([time for time in times if time is not None], default=None)

    @property
    def hosts_at_hand(self) -> int:
        """How many are in contact, and could run workers."""
        return len(self.hosts) - len(self.contact.absent) - len(self.unkillable_in_contact)

    @property
    def missing_hosts(self) -> list[str]:
        """Those that a scheduler has started, and that haven't joined."""
        return [host for host in self.gathering.scheduled if host not in self.hosts]

    @property
    def unkillable_in_contact(self) -> list[str]:
        if not self.plan:
            return []  # No host has had workers, so a burst of joins needs no search.
        absent = self.contact.absent
        return [
            host.id for host in self.hosts.values() if host.unkillable and host.id not in absent
        ]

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

    def is_first(self, host: str) -> bool:
        """Whether the host has rank 0, and so the rendezvous."""
        return self.plan is not None and self.plan.slots[0].host == host
