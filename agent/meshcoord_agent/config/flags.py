"""`meshrun`'s command line, as click has parsed it. `meshrun --help` says what each flag means."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
from typing import Literal


@dataclass(frozen=True)
class Launcher:
    """What an agent knows of the `meshrun --hosts` that has started it."""

    id: str
    node_rank: int | None
    # It has started the coordinator, and has done so on this host.
    owns_coordinator: bool
    coordinator_is_here: bool
    # Whether its user has asked for the job to stop.
    is_stopping: Callable[[], bool]
    # It takes the kind of a piece of news, and its fields.
    tell: Callable[..., None]


@dataclass(frozen=True)
class Flags:
    script: str | None
    args: tuple[str, ...]

    # Ours.
    hosts: str | None
    hostfile: Path | None
    ssh: str | None
    export: tuple[str, ...]
    detach: bool
    check: bool
    health_check: str | None
    on_event: str | None
    coordinator: str | None
    job: str | None
    spares: int
    strict: bool
    devices: int | None
    mesh: str | None
    runtime: str | None
    mode: str | None
    device: str
    eager: bool
    lazy: bool
    split: bool
    no_split: bool
    auto_sharding: bool
    host_id: str | None
    topology: str
    join_timeout: float | None
    hang_timeout: float | Literal["auto"] | None
    first_step_timeout: float | None
    restart_window: float | None
    restart_backoff: float | None
    preload: str
    no_warm: bool
    share_compile_cache: bool
    no_monitor: bool
    rendezvous_port: int | None
    snapshots: bool
    snapshot_every: int | None
    snapshot_dir: str | None
    snapshot_dir_every: float | None
    discard_snapshots: bool
    snapshot_copies: int | None
    snapshot_addr: str | None
    snapshot_port: int | None
    log_format: str
    token_file: Path | None
    insecure: bool
    tls_cert: str | None
    tls_key: str | None
    tls_ca: str | None

    # torchrun's.
    nnodes: tuple[int, int] | None
    nproc_per_node: int | str | None
    node_rank: int | None
    standalone: bool
    max_restarts: int
    shutdown_timeout: float | None
    module: bool
    no_python: bool
    run_path: bool
    master_addr: str | None
    master_port: int | None
    rdzv_backend: str | None
    rdzv_endpoint: str | None
    rdzv_id: str | None
    rdzv_conf: dict[str, str]
    local_addr: str | None
    role: str
    log_dir: str | None
    redirects: dict[int | None, int] | None
    tee: dict[int | None, int] | None
    local_ranks_filter: frozenset[int] | None
    duplicate_stdout_filters: tuple[str, ...] | None
    duplicate_stderr_filters: tuple[str, ...] | None
    numa_binding: str | None
    virtual_local_rank: bool
    signals_to_handle: tuple[Signals, ...] | None

    # torchrun's, which we take and have no use for.
    monitor_interval: str | None
    start_method: str | None
    event_log_handler: str | None
    logs_specs: str | None

    # No flag gives this.
    launcher: Launcher | None = None
