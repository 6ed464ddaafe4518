"""What `meshrun` was asked to do, checked and with its defaults filled in."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path

from meshcoord_agent.config.coordinator_address import (
    CoordinatorLocation,
    torchruns_backend,
)
from meshcoord_agent.config.device_choice import (
    choose_mode,
    device_asked_for,
    devices_wanted,
    platform_variables,
)
from meshcoord_agent.config.flags import Flags, Launcher
from meshcoord_agent.config.hostnames import wait_for_ips
from meshcoord_agent.config.job_identity import JobIdentity, find_job_identity
from meshcoord_agent.config.rdzv_conf import RdzvConf, read_rdzv_conf
from meshcoord_agent.config.rendezvous_port import RendezvousPort, choose_rendezvous_port
from meshcoord_agent.config.snapshot_dir import SnapshotDir, read_snapshot_dir
from meshcoord_agent.config.torchrun_flags import mention_meaningless
from meshcoord_agent.config.worker_environment import PER_WORKER, common_environment
from meshcoord_agent.devices import take_inventory
from meshcoord_agent.devices.interface import Inventory
from meshcoord_agent.devices.tpu import check_is_whole_slice
from meshcoord_agent.network.interfaces import described_interfaces, own_ip
from meshcoord_agent.output.agent_log import LogFunction
from meshcoord_agent.output.log_files import LogFlags
from meshcoord_agent.script import command as commands
from meshcoord_agent.script.command import Command
from meshcoord_agent.script.detect_runtime import detect_runtime
from meshcoord_agent.script.find_module import find_module
from meshcoord_agent.script.scan_imports import imports_a_library
from meshcoord_common.rpc.tls import Tls
from meshcoord_common.schedulers.variables import number
from meshcoord_hooks.jax.distributed import RUNTIME_IS_DEFAULT
from meshcoord_hooks.link import KEEPS_EXECUTABLES, NO_MONITOR, SNAPSHOTS
from meshcoord_protocol.address import is_loopback
from meshcoord_protocol.agent import Join
from meshcoord_protocol.errors import HostRefused, UsageError
from meshcoord_protocol.job import DeviceKind, Host, JobSpec, Mode, Runtime
from meshcoord_protocol.limits import MAX_DEVICES_PER_HOST, check_range
from meshcoord_protocol.mesh import DEFAULT_MESH, Mesh
from meshcoord_protocol.rules.compatibility import check_mode, check_spec

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_TORCHRUNS_TIMEOUT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


@dataclass(frozen=True)
class Options:
    command: Command
    join: Join
    inventory: Inventory
    # What all workers share.
    environment: dict[str, str]
    is_warm: bool
    # The files and folders of the libraries that --preload names.
    preloaded: list[str]
    coordinator_location: CoordinatorLocation
    rdzv: RdzvConf
    rendezvous_port: RendezvousPort
    # Empty if the coordinator is to name it.
    snapshot_address: str
    snapshot_port: int
    snapshot_dir: SnapshotDir | None
    names_coordinator: bool
    job_is_explicit: bool
    mesh_is_explicit: bool
    # Neither a flag nor the script's source has told, as behind a wrapper.
    runtime_is_default: bool
    # As far as its source shows.
    imports_torch: bool
    shutdown_timeout: float | None
    token_file: Path | None
    insecure: bool
    tls: Tls
    logging: LogFlags
    numa_binding: str | None
    virtual_local_rank: bool
    ending_signals: tuple[signal.Signals, ...]
    health_check: str | None
    on_event: str | None
    launcher: Launcher | None

    @property
    def per_worker(self) -> frozenset[str]:
        """The variables that may differ between this host's workers, or its generations."""
        for_jax = ["XLA_FLAGS"] if self.join.spec.runtime is Runtime.JAX else []
        return PER_WORKER.union(self.inventory.per_worker, for_jax, ["GLOO_SOCKET_IFNAME"])

    @property
    def expects_restarts(self) -> bool:
        """Whether a later generation is likely enough to be worth a standby's memory."""
        return _expects_restarts(self.join.spec, self.names_coordinator)


def _expects_restarts(spec: JobSpec, names_coordinator: bool) -> bool:
    is_fixed = spec.min_nodes is None and not spec.spares and not names_coordinator
    return spec.max_restarts > 0 or not is_fixed


def read_options(flags: Flags, say: LogFunction) -> Options:
    mention_meaningless(flags, say)
    flags = _in_our_terms(flags)
    rdzv = read_rdzv_conf(flags.rdzv_conf, torchruns_backend(flags), say)
    rdzv = replace(rdzv, join_timeout=flags.join_timeout or rdzv.join_timeout)
    for one, other in (("preload", "no_warm"), ("preload", "no_python"), ("module", "no_python")):
        _not_both(flags, one, other)
    command, launcher = command_of(flags), flags.launcher
    warn = say if _is_torchruns(flags) else None
    told = Runtime(flags.runtime) if flags.runtime else detect_runtime(command, warn)
    identity = find_job_identity(flags, command.name, rdzv, say)
    is_counted = isinstance(flags.nproc_per_node if flags.devices is None else flags.devices, int)
    with _as_this_hosts_fault():
        inventory = take_inventory(device_asked_for(flags, told), identity.nnodes, say, is_counted)
    if inventory.kind is DeviceKind.TPU and flags.nnodes is None and identity.nnodes == 1:
        check_is_whole_slice(say)
    if flags.check and inventory.kind is DeviceKind.TPU:
        raise UsageError("--check can't test a TPU, whose hosts only work all together.")
    if flags.hang_timeout == "auto" and (flags.no_monitor or inventory.kind is DeviceKind.TPU):
        unseen = "a stall with --no-monitor" if flags.no_monitor else "whether a TPU is at work"
        raise UsageError(f"--hang-timeout auto can't see {unseen}. Give it a number of seconds.")
    if flags.script is None and not told:
        told = Runtime.TORCH if find_module("torch") else Runtime.JAX
    runtime = told or _default_runtime(command, inventory.kind)
    if identity.summary and not launcher:
        say(f"{identity.summary}, runtime {runtime}", is_routine=True)
    host = replace(_host(flags, identity, inventory), address=_local_address(flags, rdzv, say))
    mode = choose_mode(flags, runtime, command, host)
    spec = _spec(flags, identity, rdzv, runtime, mode, inventory.kind)
    if snapshot_dir := read_snapshot_dir(flags, command, identity.job, rdzv.join_timeout, say):
        every = spec.snapshot_every or 0
        spec = replace(spec, snapshot_every=every, snapshot_dir_every=snapshot_dir.every)

    command = _under_python_exec(flags, command)
    check_spec(spec)
    xla_on_gpus = spec.runtime is Runtime.XLA and spec.device is DeviceKind.CUDA
    if xla_on_gpus and not find_module("torch_xla_cuda_plugin"):
        raise UsageError(
            "this host has GPUs, but torch_xla can't use them without its CUDA plugin.\n"
            "Use --device cpu, or --runtime torch."
        )
    check_mode(spec, spec.mode, spec.nnodes * host.devices, host.not_per_device)
    for accelerator in host.accelerators:
        if accelerator.fault:
            say(f"device {accelerator.index} ({accelerator.id}) is unhealthy: {accelerator.fault}")

    if flags.numa_binding and all(each.numa_node is None for each in host.accelerators):
        say("--numa-binding has no effect: this host has no accelerator with a NUMA node")

    ending_signals = flags.signals_to_handle or ENDING_SIGNALS
    environment = inventory.defaults | common_environment(spec, host, ending_signals)
    environment |= platform_variables(flags, runtime, spec.device)
    if flags.no_monitor:
        environment[NO_MONITOR] = "1"
    if spec.snapshot_every is not None:
        environment[SNAPSHOTS] = "1"
    if runtime is Runtime.JAX and _expects_restarts(spec, bool(flags.coordinator)):
        environment[KEEPS_EXECUTABLES] = "1"
    if not told and not command.source:
        environment[RUNTIME_IS_DEFAULT] = "1"
    preloaded = [path for name in flags.preload.split(",") for path in _paths_of(name.strip())]
    has_libraries = imports_a_library(command)
    return Options(
        command=command,
        join=Join(
            identity.job,
            spec,
            host,
            id_is_explicit=flags.host_id is not None,
            job_is_guessed=identity.job_is_guessed,
            hints=identity.hints,
            submission=identity.submission,
            discards_snapshots=bool(snapshot_dir and snapshot_dir.discards),
            announces=bool(flags.on_event),
            has_coordinator=bool(launcher and launcher.coordinator_is_here),
        ),
        inventory=inventory,
        environment=environment,
        is_warm=bool(command.source and not flags.no_warm and (has_libraries or preloaded)),
        preloaded=preloaded,
        coordinator_location=identity.coordinator_location,
        rdzv=rdzv,
        rendezvous_port=choose_rendezvous_port(flags, identity, command),
        snapshot_address=_snapshot_address(flags),
        snapshot_port=flags.snapshot_port or 0,
        snapshot_dir=snapshot_dir,
        names_coordinator=bool(flags.coordinator),
        job_is_explicit=identity.job_is_explicit,
        mesh_is_explicit=flags.mesh is not None,
        runtime_is_default=not told,
        imports_torch=spec.runtime is Runtime.TORCH
        and has_libraries
        and bool(find_module("torch")),
        shutdown_timeout=flags.shutdown_timeout,
        token_file=flags.token_file,
        insecure=flags.insecure,
        tls=Tls(flags.tls_cert, flags.tls_key, flags.tls_ca),
        logging=LogFlags(**{field.name: getattr(flags, field.name) for field in fields(LogFlags)}),
        numa_binding=flags.numa_binding,
        virtual_local_rank=flags.virtual_local_rank,
        ending_signals=ending_signals,
        health_check=flags.health_check,
        on_event=flags.on_event,
        launcher=launcher,
    )


@contextlib.contextmanager
def _as_this_hosts_fault() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise HostRefused(str(error)) from None


def _in_our_terms(flags: Flags) -> Flags:
    """The flags with torchrun's translated into ours. Where both are given, ours win."""
    if flags.run_path:
        flags = replace(flags, module=False, no_python=False)
    if flags.shutdown_timeout is None and os.environ.get(_TORCHRUNS_TIMEOUT):
        flags = replace(flags, shutdown_timeout=number(os.environ, _TORCHRUNS_TIMEOUT, 0, 10**9))
    if flags.devices is None and flags.nproc_per_node is not None:
        flags = replace(flags, mode=flags.mode or Mode.PER_DEVICE)
        if flags.device == "auto":
            kinds: dict[object, str] = {"cpu": "cpu", "gpu": "cuda"}
            flags = replace(flags, device=kinds.get(flags.nproc_per_node, "auto"))
    return flags


def _is_torchruns(flags: Flags) -> bool:
    """Whether the line seems to have been written for torchrun."""
    return bool(
        flags.nproc_per_node or flags.rdzv_endpoint or flags.master_addr or flags.standalone
    )


def _local_address(flags: Flags, rdzv: RdzvConf, say: LogFunction) -> str:
    if not (name := flags.local_addr):
        return ""
    ip = wait_for_ips(name, "--local-addr", rdzv.join_timeout, say)[0]
    # A machine's own name often resolves to loopback, which would tell others nothing.
    return "" if is_loopback(ip) and name not in ("localhost", ip) else ip


def _snapshot_address(flags: Flags) -> str:
    if (name := flags.snapshot_addr) is None:
        return ""
    if ip := own_ip(name):
        return ip
    raise UsageError(
        f"--snapshot-addr {name!r} is neither an IP of this host nor an interface that has one. "
        f"It has {described_interfaces()}."
    )


def command_of(flags: Flags) -> Command:
    """What the workers run. Raises UsageError if it isn't there."""
    if flags.script is None:
        return Command((sys.executable, "-u", "-c", ""), "check")
    if flags.module and not flags.run_path:
        return commands.module(flags.script, flags.args)
    make = commands.program if flags.no_python and not flags.run_path else commands.script
    return make(flags.script, flags.args)


def _under_python_exec(flags: Flags, command: Command) -> Command:
    python = os.environ.get("PYTHON_EXEC") or sys.executable
    if python == sys.executable or flags.no_python or flags.run_path:
        return command
    return replace(commands.program(python, command.argv[1:]), name=command.name)


def _host(flags: Flags, identity: JobIdentity, inventory: Inventory) -> Host:
    node_rank, wanted = identity.node_rank, devices_wanted(flags, inventory.kind)
    if wanted is not None:
        check_range("a host's number of devices", wanted, 1, MAX_DEVICES_PER_HOST)
    host = Host(identity.host_id, secrets.token_hex(8), 1, topology=identity.topology)
    host = replace(host, role=flags.role, machine=identity.machine)
    with _as_this_hosts_fault():
        host = replace(inventory.offer(host, wanted), node_rank=node_rank, strict=flags.strict)

    # The user may have hidden some of the accelerators that the scheduler gave, or want none.
    given = None if wanted is not None or flags.device == "cpu" else identity.devices
    if given and (given < host.devices or not host.accelerators):
        host = inventory.offer(host, given)

    if flags.launcher:
        # A TPU's hosts have an order of their own.
        listed = None if host.tpu else flags.launcher.node_rank
        host = replace(host, launcher=flags.launcher.id, node_rank=listed)
    if node_rank is not None:
        check_range("--node-rank", node_rank, 0, identity.nnodes - 1)
        fixed = host.tpu.slice_index * host.tpu.hosts + host.tpu.worker_id if host.tpu else None
        if fixed not in (None, node_rank):
            raise UsageError(f"--node-rank is {node_rank}, but the TPU makes this host {fixed}.")
    return host


def _default_runtime(command: Command, device: DeviceKind) -> Runtime:
    if device is DeviceKind.TPU:
        raise UsageError(
            f"we can't tell whether {command.name} drives this TPU with JAX or PyTorch/XLA.\n"
            "Give --runtime jax or xla."
        )
    return Runtime.TORCH


def _spec(
    flags: Flags,
    identity: JobIdentity,
    rdzv: RdzvConf,
    runtime: Runtime,
    mode: Mode,
    device: DeviceKind,
) -> JobSpec:
    return JobSpec(
        nnodes=identity.nnodes,
        min_nodes=None if identity.min_nodes == identity.nnodes else identity.min_nodes,
        spares=flags.spares,
        hang_timeout=None if flags.hang_timeout == "auto" else flags.hang_timeout,
        hang_timeout_is_auto=flags.hang_timeout == "auto",
        share_compile_cache=flags.share_compile_cache,
        first_step_timeout=flags.first_step_timeout,
        mesh=DEFAULT_MESH if flags.mesh is None else Mesh.parse(flags.mesh),
        runtime=runtime,
        mode=mode,
        max_restarts=flags.max_restarts,
        restart_window=flags.restart_window,
        restart_backoff=flags.restart_backoff,
        snapshot_every=flags.snapshot_every or (0 if flags.snapshots else None),
        snapshot_copies=flags.snapshot_copies,
        join_timeout=rdzv.join_timeout,
        last_call=rdzv.last_call,
        device=device,
        eager=_either(flags, "eager", "lazy"),
        split=_either(flags, "split", "no_split"),
        auto_sharding=flags.auto_sharding,
        check=flags.check,
        health_check=bool(flags.health_check),
        check_only=flags.script is None,
    )


def _paths_of(library: str) -> list[str]:
    """Where a library that --preload names is installed."""
    if not library:
        return []
    if not (spec := find_module(library.partition(".")[0])):
        raise UsageError(f"--preload {library}: no such module is installed.")
    folders = spec.submodule_search_locations
    return [os.path.join(folder, "") for folder in folders] if folders else [str(spec.origin)]


def _not_both(flags: Flags, one: str, other: str) -> None:
    if getattr(flags, one) and getattr(flags, other):
        raise UsageError(f"--{one} and --{other.replace('_', '-')} can't be used together.")


def _either(flags: Flags, yes: str, no: str) -> bool | None:
    """True or False for whichever of two opposite flags is given, and None for neither."""
    _not_both(flags, yes, no)
    if getattr(flags, no):
        return False
    return True if getattr(flags, yes) else None
