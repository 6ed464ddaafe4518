"""What `meshrun` was asked to do, checked and with its defaults filled in."""

from __future__ import annotations

import getpass
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshcoord_agent import command as commands
from meshcoord_agent.command import Command
from meshcoord_agent.environment import common_environment
from meshcoord_agent.inventory import take_inventory
from meshcoord_agent.inventory.interface import Inventory
from meshcoord_agent.preloading import Preload, detect_runtime, plan_preloads
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import Join
from meshcoord_protocol.compatibility import check_mode, check_spec, default_mode
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import DeviceKind, Host, JobSpec, Mode, Runtime
from meshcoord_protocol.limits import MAX_NAME_LENGTH
from meshcoord_protocol.mesh import DEFAULT_MESH, Mesh

Flags = Mapping[str, Any]


@dataclass(frozen=True)
class Options:
    command: Command
    join: Join
    inventory: Inventory
    # What all workers share.
    environment: dict[str, str]
    preloads: list[Preload]
    # None to embed one.
    coordinator: Address | None
    job_is_explicit: bool
    mesh_is_explicit: bool
    # As far as its source shows.
    imports_torch: bool
    shutdown_timeout: float
    token_file: Path | None
    insecure: bool


def read_options(flags: Flags, say: Callable[[str], None]) -> Options:
    for one, other in (("preload", "no_warm"), ("preload", "no_python"), ("module", "no_python")):
        if flags[one] and flags[other]:
            raise UsageError(f"--{one} and --{other.replace('_', '-')} can't be used together.")
    command = _command(flags)
    kind = None if flags["device"] == "auto" else DeviceKind(flags["device"])
    inventory = take_inventory(kind, flags["nnodes"], say)
    spec = _spec(flags, _runtime(flags, command, inventory.kind), inventory.kind)

    named = flags["host_id"] is not None
    host_id = flags["host_id"] if named else socket.gethostname()
    host = Host(host_id, secrets.token_hex(8), devices=1, topology=flags["topology"])
    host = inventory.offer(host, flags["devices"])
    check_spec(spec)
    check_mode(spec, spec.mode, spec.nnodes * host.devices, host.not_per_device)
    for accelerator in host.accelerators:
        if accelerator.fault:
            say(f"device {accelerator.index} ({accelerator.id}) is unhealthy: {accelerator.fault}")

    job = f"{_user()}-{command.name}"[:MAX_NAME_LENGTH] if flags["job"] is None else flags["job"]
    environment = inventory.defaults | common_environment(spec, host.devices)
    extra = [name for name in map(str.strip, flags["preload"].split(",")) if name]
    preloads = plan_preloads(command, spec.runtime, environment, extra)
    return Options(
        command=command,
        join=Join(job, spec, host, id_is_explicit=named),
        inventory=inventory,
        environment=environment,
        preloads=[] if flags["no_warm"] else preloads,
        coordinator=None if flags["coordinator"] is None else Address.parse(flags["coordinator"]),
        job_is_explicit=flags["job"] is not None,
        mesh_is_explicit=flags["mesh"] is not None,
        imports_torch=spec.runtime is Runtime.TORCH and any(p.module == "torch" for p in preloads),
        shutdown_timeout=flags["shutdown_timeout"],
        token_file=flags["token_file"],
        insecure=flags["insecure"],
    )


def _command(flags: Flags) -> Command:
    if flags["module"]:
        return commands.module(flags["script"], flags["args"])
    make = commands.program if flags["no_python"] else commands.script
    return make(flags["script"], flags["args"])


def _runtime(flags: Flags, command: Command, device: DeviceKind) -> Runtime:
    if runtime := Runtime(flags["runtime"]) if flags["runtime"] else detect_runtime(command):
        return runtime
    if device is DeviceKind.TPU:
        raise UsageError(
            f"we can't tell whether {command.name} drives this TPU with JAX or PyTorch/XLA.\n"
            "Give --runtime jax or xla."
        )
    return Runtime.TORCH


def _spec(flags: Flags, runtime: Runtime, device: DeviceKind) -> JobSpec:
    return JobSpec(
        nnodes=flags["nnodes"],
        mesh=DEFAULT_MESH if flags["mesh"] is None else Mesh.parse(flags["mesh"]),
        runtime=runtime,
        mode=Mode(flags["mode"]) if flags["mode"] else default_mode(runtime),
        max_restarts=flags["max_restarts"],
        join_timeout=flags["join_timeout"],
        device=device,
        eager=_either(flags, "eager", "lazy"),
        split=_either(flags, "split", "no_split"),
        auto_sharding=flags["auto_sharding"],
    )


def _either(flags: Flags, yes: str, no: str) -> bool | None:
    if flags[yes] and flags[no]:
        raise UsageError(f"--{yes} and --{no.replace('_', '-')} can't be used together.")
    return True if flags[yes] else False if flags[no] else None


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a uid that has no name.
        return str(os.getuid())
