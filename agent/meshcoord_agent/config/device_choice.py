"""The kind of device and the mode, where the flags leave them open."""

from __future__ import annotations

import os
import subprocess
import sys

from meshcoord_agent.config.flags import Flags
from meshcoord_agent.script.command import Command
from meshcoord_agent.script.scan_imports import Calls, Imports, Sets, read_script
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import DeviceKind, Host, Mode, Runtime
from meshcoord_protocol.rules.compatibility import default_mode

_VARIABLES: dict[Runtime | None, str] = {Runtime.JAX: "JAX_PLATFORMS", Runtime.XLA: "PJRT_DEVICE"}
_PLATFORMS = {kind.value: kind for kind in DeviceKind} | dict.fromkeys(
    ("gpu", "rocm"), DeviceKind.CUDA
)


def device_asked_for(flags: Flags, runtime: Runtime | None) -> DeviceKind | None:
    """By --device, or else by the runtime's own variable."""
    if flags.device != "auto":
        return DeviceKind(flags.device)
    first, *others = os.environ.get(_VARIABLES.get(runtime, ""), "").lower().split(",")
    return None if "cpu" in others else _PLATFORMS.get(first)


def devices_wanted(flags: Flags, kind: DeviceKind) -> int | None:
    """How many devices this host should bring, or None for all that it has."""
    wanted = flags.nproc_per_node if flags.devices is None else flags.devices
    if wanted == "cpu" or (wanted == "auto" and kind is DeviceKind.CPU):
        return len(os.sched_getaffinity(0))
    if isinstance(wanted, str):
        return None if wanted in ("auto", "gpu") else _counted_by_torch(wanted)
    return wanted


def _counted_by_torch(kind: str) -> int:
    """For devices of which we have no inventory, such as Intel's xpu."""
    ask = "import sys, torch; print(getattr(torch, sys.argv[1]).device_count())"
    answer = subprocess.run([sys.executable, "-c", ask, kind], capture_output=True, text=True)
    last_word = "".join(answer.stdout.split()[-1:])
    if not (last_word.isdecimal() and int(last_word)):
        raise UsageError(
            f"--nproc-per-node {kind} is not a number, auto, gpu or cpu, and torch finds no such "
            "device here."
        )
    return int(last_word)


def platform_variables(flags: Flags, runtime: Runtime, device: DeviceKind) -> dict[str, str]:
    """What tells the runtime of its device. Only --device overrules the user's own value."""
    name = _VARIABLES.get(runtime, "")
    is_set = bool(os.environ.get(name))
    if runtime is Runtime.XLA and (not is_set or flags.device != "auto"):
        return {name: device.upper()}
    return {name: "cpu"} if runtime is Runtime.JAX and is_set and flags.device == "cpu" else {}


def choose_mode(flags: Flags, runtime: Runtime, command: Command, host: Host) -> Mode:
    if flags.mode:
        return Mode(flags.mode)
    has_choice = runtime is Runtime.XLA and host.accelerators and not host.not_per_device
    if has_choice and command.source and _expects_a_process_per_chip(command):
        return Mode.PER_DEVICE
    return default_mode(runtime)


def _expects_a_process_per_chip(command: Command) -> bool:
    """Whether a torch_xla script is of the kind that torchrun runs.

    Without `init_process_group`, nothing would join its processes up. It is then left to spawn its
    own, as `torch_xla.launch` does under plain Python.
    """
    calls = set()
    for action in read_script(command, ("meshcoord", "torch", "torch_xla")):
        match action:
            case Calls(function):
                calls.add(function)
            case Imports(module) if module.partition(".")[0] == "meshcoord":
                return False
            case Sets("XLA_USE_SPMD"):
                return False
    is_spmd = "use_spmd" in calls or "XLA_USE_SPMD" in os.environ
    return "init_process_group" in calls and "spawn" not in calls and not is_spmd
