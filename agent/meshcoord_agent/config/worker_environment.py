"""The workers' environment: the agent's own, less its flags and token, plus torchrun's."""

from __future__ import annotations

import os
from collections.abc import Sequence
from signal import Signals

from meshcoord_common.cli.commandline import VARIABLE_PREFIX
from meshcoord_hooks import site
from meshcoord_hooks.link import AGENT_VARIABLE, IS_JAX_JOB
from meshcoord_protocol.job import Assignment, DeviceKind, Host, JobSpec, Mode, Runtime

RESTART_COUNT = "TORCHELASTIC_RESTART_COUNT"
# These can't be known before a generation starts.
PER_GENERATION = frozenset(
    {"MASTER_ADDR", "MASTER_PORT", RESTART_COUNT, "TORCHELASTIC_ERROR_FILE", AGENT_VARIABLE}
)
PER_WORKER = PER_GENERATION | frozenset(
    """
    RANK LOCAL_RANK GROUP_RANK ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE
    ROLE_WORLD_SIZE TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE
    """.split()  # noqa: SIM905
)
_VISIBLE = "CUDA_VISIBLE_DEVICES"
# An empty one comes from a template, and its reader would fail on it or take it for a choice.
_NEVER_EMPTY = ("GLOO_", "OMP_NUM_THREADS", "TORCH_DISTRIBUTED_", "TORCH_FR_", "TORCH_NCCL_")


def common_environment(spec: JobSpec, host: Host, ending: Sequence[Signals]) -> dict[str, str]:
    """What all workers and generations share, and so can be set before the template imports."""
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if spec.runtime is Runtime.TORCH and not os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE"):
        defaults["TORCH_FR_BUFFER_SIZE"] = "2000"  # Newer torch's default. In 2.9 it is off.
    if host.devices > 1 and spec.mode is Mode.PER_DEVICE:
        defaults["OMP_NUM_THREADS"] = "1"
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(VARIABLE_PREFIX)
        and name not in PER_WORKER
        and (value or not name.startswith(_NEVER_EMPTY))
    }
    fixed = {
        "ROLE_NAME": host.role,
        "TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(signum.name for signum in ending),
    }
    return defaults | inherited | fixed | _for_runtime(spec, host.devices)


def _for_runtime(spec: JobSpec, devices: int) -> dict[str, str]:
    if spec.runtime is Runtime.JAX:
        return site.on_path(os.environ) | {IS_JAX_JOB: "1"}
    if spec.runtime is Runtime.XLA and spec.device is DeviceKind.CPU:
        # There is only ever one process, so its count doesn't depend on the mode.
        return {"CPU_NUM_DEVICES": str(devices)}
    return {}


def runtime_variables(spec: JobSpec, assignment: Assignment) -> dict[str, str]:
    """A flag and not JAX_NUM_CPU_DEVICES, which is read at import, before the mode is known."""
    if spec.runtime is not Runtime.JAX or spec.device is not DeviceKind.CPU:
        return {}
    devices = assignment.devices if assignment.mode is Mode.SPMD else 1
    flag = f"--xla_force_host_platform_device_count={devices}"
    return {"XLA_FLAGS": f"{flag} {os.environ.get('XLA_FLAGS', '')}".strip()}


def worker_variables(
    assignment: Assignment, local_rank: int, run_name: str, socket_name: str
) -> dict[str, str]:
    rank = assignment.ranks[local_rank]
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": assignment.host_rank,
        "ROLE_RANK": rank - assignment.other_roles_before,
        "WORLD_SIZE": assignment.world_size,
        "LOCAL_WORLD_SIZE": len(assignment.ranks),
        "GROUP_WORLD_SIZE": assignment.hosts,
        "ROLE_WORLD_SIZE": assignment.world_size - assignment.other_roles,
        "MASTER_ADDR": assignment.master.host,
        "MASTER_PORT": assignment.master.port,
        RESTART_COUNT: assignment.restarts,
        "TORCHELASTIC_RUN_ID": run_name,
        "TORCHELASTIC_USE_AGENT_STORE": assignment.rendezvous.hosted,
        AGENT_VARIABLE: f"{socket_name}:{local_rank}",
    }
    return {name: str(value) for name, value in variables.items()}


def without_sign_of_torchrun(
    spec: JobSpec, mode: Mode, variables: dict[str, str]
) -> dict[str, str]:
    """torch_xla takes a host's only worker under torchrun to be meant for one chip."""
    if spec.runtime is not Runtime.XLA or mode is not Mode.SPMD:
        return variables
    return {name: value for name, value in variables.items() if name != "TORCHELASTIC_RUN_ID"}


def with_virtual_local_rank(variables: dict[str, str], assignment: Assignment) -> dict[str, str]:
    """The variables for a script that was written to use cuda:0."""
    local_rank, virtual = int(variables["LOCAL_RANK"]), {"LOCAL_RANK": "0"}
    listed = variables.get(_VISIBLE, os.environ.get(_VISIBLE))
    devices = range(len(assignment.ranks)) if listed is None else listed.split(",")
    if assignment.mode is Mode.PER_DEVICE and local_rank < len(devices):
        virtual[_VISIBLE] = str(devices[local_rank]).strip()
        if "HIP_VISIBLE_DEVICES" in variables:
            virtual["HIP_VISIBLE_DEVICES"] = virtual[_VISIBLE]
    return variables | virtual
