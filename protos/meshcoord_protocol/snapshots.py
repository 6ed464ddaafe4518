"""The values of snapshots.proto, which documents their fields."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

from meshcoord_protocol import limits
from meshcoord_protocol.compiled import GetCompiled, ListCompiled

ALIGNMENT = 64
_CHILDREN = 8
# A rank that has taken none when another has taken this many is unlikely ever to.
SNAPSHOTS_TO_NOTICE = 5
# The generation of a snapshot that an earlier run has left on disk.
EARLIER_RUN = -1
SAME_STEPS = "Nothing can be restored unless every rank calls it, at the same steps."


def starts_of(sizes: Iterable[int]) -> list[int]:
    """Where pieces or blocks of these sizes begin in a buffer. One more entry gives its end."""
    return list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))


def neighbours_of(host_rank: int, hosts: int) -> list[int]:
    """In the tree along which hosts tell each other how far copying has got."""
    parent = [(host_rank - 1) // _CHILDREN] if host_rank else []
    first_child = host_rank * _CHILDREN + 1
    return [*parent, *range(first_child, min(first_child + _CHILDREN, hosts))]


@dataclass(frozen=True, order=True)
class SnapshotId:
    generation: int
    attempt: int
    number: int
    step: int


@dataclass(frozen=True)
class Flaw:
    snapshot: SnapshotId
    reason: str


@dataclass(frozen=True, order=True)
class PartId:
    snapshot: SnapshotId
    host_rank: int
    hosts: int

    def __post_init__(self) -> None:
        limits.check_range("a snapshot's hosts", self.hosts, self.host_rank + 1, limits.MAX_HOSTS)


@dataclass(frozen=True)
class Blocks:
    sizes: tuple[int, ...]
    checksums: tuple[int, ...]

    def __post_init__(self) -> None:
        blocks = max(1, len(self.checksums))
        limits.check_range("a buffer's number of blocks", len(self.sizes), blocks, blocks)

    @cached_property
    def starts(self) -> list[int]:
        return starts_of(self.sizes)

    @property
    def end(self) -> int:
        return self.starts[-1]

    def covering(self, spans: Iterable[tuple[int, int]]) -> set[int]:
        """The numbers of the blocks that have these bytes, and that of the index."""
        index = len(self.sizes) - 1
        numbers = {index}
        for start, end in spans:
            first = bisect_right(self.starts, start) - 1
            numbers.update(range(first, min(bisect_left(self.starts, end), index)))
        return numbers


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    secret: bytes = field(repr=False)
    certificate: bytes = b""

    def __post_init__(self) -> None:
        limits.check_name("an agent's address", self.address)
        limits.check_range("an agent's port", self.port, 1, 2**16 - 1)
        for key in (self.secret, self.certificate):
            limits.check_range("the length of a key", len(key), 0, 32)


@dataclass(frozen=True)
class Peer:
    host: str
    endpoint: Endpoint


@dataclass(frozen=True)
class HeldPart:
    id: PartId
    bytes: int


@dataclass(frozen=True)
class OnDisk:
    first: PartId
    path: str
    time: float


@dataclass(frozen=True)
class SnapshotStatus:
    step: int
    bytes: int
    copies: int
    copied_step: int | None = None
    copies_wanted: int = 0
    disk: OnDisk | None = None


@dataclass(frozen=True)
class RestoreResult:
    snapshot: SnapshotId | None
    reason: str = ""
    sources: tuple[str, ...] = ()
    reached: int | None = None
    is_from_disk: bool = False
    newer_than: int | None = None


@dataclass(frozen=True)
class DiskReport:
    snapshots: tuple[OnDisk, ...] = ()
    wanted: SnapshotId | None = None
    round: int = 0
    has_failed: bool = False
    why: str = ""
    refusal: str = ""


@dataclass(frozen=True)
class Holdings:
    generation: int
    endpoint: Endpoint | None = None
    parts: Sequence[HeldPart] = ()
    latest: SnapshotStatus | None = None
    restores: int = 0
    wants_offer: bool = False
    wants_all_parts: bool = False
    result: RestoreResult | None = None
    is_taking: bool = False
    begun: int = 0
    flaw: Flaw | None = None
    disk: DiskReport | None = None
    wants_compiled: bool = False

    def __post_init__(self) -> None:
        limits.check_range("a host's number of parts", len(self.parts), 0, limits.MAX_HOSTS)


@dataclass(frozen=True)
class Copying:
    generation: int
    address: str
    peers: tuple[Peer, ...] = ()
    neighbours: tuple[Peer, ...] = ()
    hand_over: bool = False
    retain: bool = False
    compile_sources: tuple[Peer, ...] = ()


@dataclass(frozen=True)
class DiskOrder:
    round: int = 0
    snapshot: SnapshotId | None = None
    host_ranks: tuple[int, ...] = ()
    hosts: int = 0
    may_leave: bool = False
    snapshots_from: int = 0

    def is_for(self, snapshot: SnapshotId) -> bool:
        return self.snapshot is not None and replace(self.snapshot, step=snapshot.step) == snapshot


@dataclass(frozen=True)
class Holder:
    peer: Peer
    parts: tuple[PartId, ...]


@dataclass(frozen=True)
class RestoreOffer:
    generation: int
    restores: int
    snapshots: tuple[PartId, ...] = ()
    reason: str = ""
    holders: tuple[Holder, ...] = ()
    has_all_parts: bool = False
    on_disk: tuple[SnapshotId, ...] = ()
    to_copy: tuple[PartId, ...] = ()


@dataclass(frozen=True)
class Restored:
    generation: int
    step: int | None
    steps_lost: int | None
    message: str


@dataclass(frozen=True)
class Manifest:
    part: PartId
    buffers: tuple[Blocks, ...]

    def __post_init__(self) -> None:
        limits.check_range("a part's buffers", len(self.buffers), 1, limits.MAX_DEVICES_PER_HOST)


@dataclass(frozen=True)
class GetBlocks:
    part: PartId
    local_rank: int = 0
    blocks: tuple[int, ...] = ()


@dataclass(frozen=True, order=True)
class Target:
    epoch: int
    number: int


@dataclass(frozen=True)
class Standing:
    generation: int
    restores: int
    host_rank: int
    settled: SnapshotId | None
    target: Target
    awaited: tuple[int, ...]


@dataclass(frozen=True)
class Put:
    part: PartId
    sizes: tuple[int, ...]
    manifest: Manifest | None = None
    settled: SnapshotId | None = None
    is_retained: bool = False

    def __post_init__(self) -> None:
        limits.check_range("a part's buffers", len(self.sizes), 1, limits.MAX_DEVICES_PER_HOST)


@dataclass(frozen=True)
class Spans:
    part: PartId


@dataclass(frozen=True)
class PeerRequest:
    body: Put | Spans | Manifest | GetBlocks | Standing | ListCompiled | GetCompiled | None


@dataclass(frozen=True)
class PeerReply:
    refusal: str = ""
    wants_bytes: bool = False
    manifest: Manifest | None = None
    found: tuple[GetBlocks, ...] = ()
    is_alike: bool = False
    lacks_memory: bool = False


@dataclass(frozen=True)
class Turn:
    writer: int
    count: int


@dataclass(frozen=True)
class Share:
    step: int
    turn: Turn
    keys: tuple[int, ...]
    fingerprints: tuple[int, ...]
    sizes: tuple[int, ...]
    can_wait: bool = False


@dataclass(frozen=True)
class Shared:
    writers: tuple[int, ...]
    unshared: tuple[int, ...] = ()


@dataclass(frozen=True)
class Reserve:
    step: int
    turn: Turn
    sizes: tuple[int, ...]
    can_wait: bool = False


@dataclass(frozen=True)
class Reserved:
    buffer: int
    buffers: tuple[int, ...]


@dataclass(frozen=True)
class Pinned:
    buffers: tuple[int, ...]


@dataclass(frozen=True)
class Commit:
    turn: Turn


@dataclass(frozen=True)
class Skip:
    step: int
    turn: Turn
    reason: str


@dataclass(frozen=True)
class FindSnapshots:
    timeout: float


@dataclass(frozen=True)
class Fetch:
    part: PartId
    local_rank: int
    starts: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()


@dataclass(frozen=True)
class Fetched:
    refusal: str = ""
    blocks: Blocks | None = None
    ranks: int = 0
    offset: int = 0


@dataclass(frozen=True)
class EndRestore:
    pass


SnapshotRequest = (
    Share | Reserve | Pinned | Commit | Skip | FindSnapshots | Fetch | RestoreResult | EndRestore
)
SnapshotReply = Shared | Reserved | RestoreOffer | Fetched
