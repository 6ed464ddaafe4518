"""The values of job.proto, which documents their fields."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from functools import cached_property

from meshcoord_protocol import limits
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import Verdict
from meshcoord_protocol.mesh import DEFAULT_MESH, Mesh
from meshcoord_protocol.text import TextEnum, folded


class Runtime(TextEnum):
    TORCH = "torch"
    JAX = "jax"
    XLA = "xla"


class Mode(TextEnum):
    PER_DEVICE = "per-device"
    SPMD = "spmd"


class DeviceKind(TextEnum):
    CPU = "cpu"
    CUDA = "cuda"
    TPU = "tpu"


@dataclass(frozen=True)
class Layout:
    mode: Mode | None = None
    mesh: Mesh | None = None

    @classmethod
    def parse(cls, mode: str | None, mesh: str | None) -> Layout:
        return cls(
            None if mode is None else Mode.parse(mode), None if mesh is None else Mesh.parse(mesh)
        )

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in vars(self).items() if value)


class Phase(TextEnum):
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    RESTARTING = "restarting"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"

    @property
    def is_final(self) -> bool:
        return self in (Phase.SUCCEEDED, Phase.FAILED, Phase.STOPPED)


@dataclass(frozen=True)
class JobSpec:
    nnodes: int = 1
    mesh: Mesh = DEFAULT_MESH
    runtime: Runtime = Runtime.TORCH
    mode: Mode = Mode.PER_DEVICE
    max_restarts: int = 0
    join_timeout: float = field(default=600.0, compare=False)
    device: DeviceKind = DeviceKind.CPU
    eager: bool | None = None
    split: bool | None = None
    auto_sharding: bool = False
    min_nodes: int | None = None
    spares: int = field(default=0, compare=False)
    hang_timeout: float | None = None
    last_call: float = field(default=3.0, compare=False)
    restart_window: float | None = None
    restart_backoff: float | None = field(default=None, compare=False)
    first_step_timeout: float | None = None
    snapshot_copies: int | None = None
    check: bool = False
    health_check: bool = False
    check_only: bool = False
    snapshot_every: int | None = None
    snapshot_dir_every: float | None = None
    hang_timeout_is_auto: bool = False
    share_compile_cache: bool = False

    def __post_init__(self) -> None:
        limits.check_range("--nnodes", self.nnodes, 1, limits.MAX_HOSTS)
        limits.check_range("--max-restarts", self.max_restarts, 0, limits.MAX_RESTARTS)
        limits.check_range("the MIN of --nnodes", self.fewest_hosts, 1, self.nnodes)
        limits.check_range("--spares", self.spares, 0, limits.MAX_HOSTS - self.nnodes)
        limits.check_range("the last call", self.last_call, 0, limits.MAX_LAST_CALL)
        limits.check_range("--restart-backoff", self.restart_backoff or 0, 0, limits.MAX_BACKOFF)
        limits.check_range("--snapshot-copies", self.copies, 0, limits.MAX_SNAPSHOT_COPIES)
        for flag, seconds in (
            ("--join-timeout", self.join_timeout),
            ("--hang-timeout", self.hang_timeout),
            ("--first-step-timeout", self.first_step_timeout),
            ("--restart-window", self.restart_window),
            ("--snapshot-dir-every", self.snapshot_dir_every),
        ):
            if seconds is not None and not 0 < seconds < math.inf:
                raise UsageError(f"{flag} is {seconds}, but must be above 0.")

    @property
    def fewest_hosts(self) -> int:
        return self.nnodes if self.min_nodes is None else self.min_nodes

    @property
    def copies(self) -> int:
        return 1 if self.snapshot_copies is None else self.snapshot_copies

    @property
    def has_snapshot_dir(self) -> bool:
        return self.snapshot_dir_every is not None

    @property
    def is_elastic(self) -> bool:
        return self.fewest_hosts < self.nnodes

    def differences(self, other: JobSpec) -> list[tuple[str, object, object]]:
        """The flag, our value and the other's, for each field that agents must agree on."""
        ours, theirs = self._as_flags(), other._as_flags()
        return [(flag, ours[flag], theirs[flag]) for flag in ours if ours[flag] != theirs[flag]]

    def _as_flags(self) -> dict[str, object]:
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        del values["min_nodes"], values["check_only"]
        if values.pop("hang_timeout_is_auto"):
            values["hang_timeout"] = "auto"
        if self.check_only:
            values["check"] = "with no script"
        values["snapshot_copies"] = self.copies
        values["snapshot_dir"] = self.has_snapshot_dir
        values["snapshots"] = self.snapshot_every is not None
        values["snapshot_every"] = self.snapshot_every or None
        if self.is_elastic:
            values["nnodes"] = f"{self.min_nodes}:{self.nnodes}"
        return {"--" + name.replace("_", "-"): value for name, value in values.items()}


@dataclass(frozen=True)
class Accelerator:
    index: int
    id: str
    bus_id: str = ""
    numa_node: int | None = None
    domain: str = ""
    fault: str = ""


# The names of the traits that tell one launch from another.
SCRIPT_TRAIT, ARGUMENTS_TRAIT = "the script", "the arguments"
# Only a pod gives it.
SCRIPT_NAME_TRAIT = "the script's name"
# A trait's value begins with this if it is a hash.
HASH_MARK = "#"


@dataclass(frozen=True)
class Trait:
    name: str
    value: str


@dataclass(frozen=True)
class Submission:
    name: str = ""
    namespace: str = ""
    uid: str = ""

    def __post_init__(self) -> None:
        for text in filter(None, (self.name, self.namespace, self.uid)):
            limits.check_name("a Job's name, namespace or uid", text)


@dataclass(frozen=True)
class TpuPlace:
    slice: str
    slice_index: int
    worker_id: int
    hosts: int


@dataclass(frozen=True)
class Host:
    id: str
    agent_id: str
    devices: int
    address: str = ""
    coordinator_address: str = ""
    topology: str = ""
    finished: int | None = None
    accelerators: tuple[Accelerator, ...] = ()
    devices_are_detected: bool = False
    tpu: TpuPlace | None = None
    not_per_device: str = ""
    node_rank: int | None = None
    traits: tuple[Trait, ...] = ()
    strict: bool = False
    role: str = "default"
    unkillable: str = ""
    hardware_error: str = ""
    coordinator_port: int = 0
    other_addresses: tuple[str, ...] = ()
    machine: str = ""
    arguments: tuple[Trait, ...] = ()
    clock_ahead: int = 0
    launcher: str = ""
    is_checked: bool = False
    failed_check: str = ""

    def __post_init__(self) -> None:
        limits.check_name("the host id", self.id)
        limits.check_range(
            "a host's number of devices", self.devices, 1, limits.MAX_DEVICES_PER_HOST
        )
        if self.topology:
            limits.check_name("--topology", self.topology)
        if self.role.strip(" "):
            limits.check_name("--role", self.role)
        limits.check_range("a host's number of IPs", len(self.other_addresses), 0, limits.MAX_IPS)
        addresses = (self.address, self.coordinator_address, *self.other_addresses)
        for text in filter(None, (self.agent_id, self.machine, self.launcher, *addresses)):
            limits.check_name("an agent's id or address", text)
        most = limits.MAX_DEVICES_PER_HOST
        limits.check_range("a host's number of accelerators", len(self.accelerators), 0, most)
        for traits in (self.traits, self.arguments):
            limits.check_range("a host's number of traits", len(traits), 0, limits.MAX_TRAITS)

    # Every restart asks every host for these.

    @cached_property
    def accelerator_indices(self) -> tuple[int, ...]:
        return tuple(each.index for each in self.accelerators)

    @cached_property
    def first_faulty(self) -> Accelerator | None:
        return next((each for each in self.accelerators if each.fault), None)

    @cached_property
    def launch(self) -> str:
        """The hashes of its script and of the script's arguments."""
        return "".join(t.value for t in self.traits if t.name in (SCRIPT_TRAIT, ARGUMENTS_TRAIT))


@dataclass(frozen=True)
class Rendezvous:
    address: str
    port: int
    hosted: bool
    host: str = ""
    shared_port: int = 0


@dataclass(frozen=True)
class Assignment:
    generation: int
    mesh: Mesh
    mode: Mode
    host_rank: int
    hosts: int
    first_device: int
    devices: int
    address: str
    rendezvous: Rendezvous
    restarts: int
    accelerators: tuple[int, ...] = ()
    mesh_was_replaced: bool = False
    not_per_device: str = ""
    other_roles_before: int = 0
    other_roles: int = 0
    route: Rendezvous | None = None
    address_is_doubtful: bool = False

    @property
    def master(self) -> Address:
        """The workers' MASTER_ADDR and MASTER_PORT."""
        there = self.route or self.rendezvous
        return Address(there.address, there.port)

    @property
    def world_size(self) -> int:
        return self.hosts if self.mode is Mode.SPMD else self.mesh.size

    @property
    def ranks(self) -> range:
        """The host's ranks, by local rank."""
        return ranks_of_host(self.mode, self.host_rank, self.first_device, self.devices)


def ranks_of_host(mode: Mode, host_rank: int, first_device: int, devices: int) -> range:
    if mode is Mode.SPMD:
        return range(host_rank, host_rank + 1)
    return range(first_device, first_device + devices)


def devices_of_worker(mode: Mode, local_rank: int, devices: int) -> range:
    """Which of its host's devices a worker owns."""
    return range(devices) if mode is Mode.SPMD else range(local_rank, local_rank + 1)


@dataclass(frozen=True)
class Outcome:
    phase: Phase
    exit_code: int
    message: str
    verdict: Verdict | None = None
    is_hosts_only: bool = False


@dataclass(frozen=True)
class GroupReport:
    name: str
    size: int
    eager: bool
    split: bool
    seconds: float


@dataclass(frozen=True)
class Report:
    runtime: Runtime
    backend: str
    seconds: float
    groups: tuple[GroupReport, ...]
    mesh: Mesh
    positions: tuple[int, ...]


@dataclass(frozen=True)
class FeatureOff:
    feature: str
    why: str
    hosts: tuple[str, ...] = ()

    def __str__(self) -> str:
        where = f" on {folded(self.hosts)}" if self.hosts else ""
        return f"{self.feature} is off{where}: {self.why}"


@dataclass(frozen=True)
class Worker:
    local_rank: int
    pid: int
    report: Report | None = None
    called_init: bool = False
    log: str = ""


@dataclass(frozen=True)
class BarrierFailure:
    name: str
    message: str
    missing: tuple[int, ...]


@dataclass(frozen=True)
class Variant:
    payload: bytes
    count: int
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Decided:
    name: str
    value: bytes | None = None
    refusal: str = ""
    is_final: bool = False


@dataclass(frozen=True)
class Progress:
    generation: int
    step: int
    steps_per_second: float
    age: float = 0.0
    is_inferred: bool = False
    first_step: int | None = None
    is_irregular: bool = False
