"""The hosts of a launch, and what each is given."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from meshcoord_agent.config.flags import Flags
from meshcoord_common.cli.commandline import VARIABLE_PREFIX
from meshcoord_common.rpc.credentials import TOKEN_VARIABLE
from meshcoord_common.schedulers.hostfile import Entry, read_entries
from meshcoord_common.schedulers.hostlist import expand
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import check_name, check_range
from meshcoord_protocol.text import count

# Each is an ssh process, a thread and several descriptors.
_MOST_HOSTS = 512
# Nothing that ssh could take for an option, or a ProxyCommand's shell for syntax.
_LOGIN = re.compile(r"(\w[\w.-]*@)?\w[\w.:-]*", re.ASCII)
_PASSED_ON = (
    *(
        "NCCL_",
        "RCCL_",
        "GLOO_",
        "UCX_",
        "FI_",
        "CUDA_",
        "CUBLAS_",
        "CUDNN_",
        "HSA_",
        "OMP_",
        "MKL_",
    ),
    *("TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "PYTORCH_", "TRITON_", "PYTHON"),
    *("JAX_", "XLA_", "PJRT_", "LIBTPU_", "TORCHELASTIC_LOG_", "PET_", VARIABLE_PREFIX),
)
# These are about this machine.
_KEPT_BACK = (
    "CUDA_VISIBLE_DEVICES",
    "NCCL_HOSTID",
    "PYTHONHOME",
    "MESHCOORD_AGENT",
    TOKEN_VARIABLE,
)
_FOR_ONE_HOST = ("node_rank", "host_id", "local_addr", "master_addr", "rdzv_endpoint", "standalone")


@dataclass(frozen=True)
class Target:
    name: str
    # As ssh takes it, perhaps with a user and a port.
    login: str
    devices: int | None = None
    topology: str = ""


def read_targets(flags: Flags) -> list[Target]:
    for name in _FOR_ONE_HOST:
        if (value := getattr(flags, name)) is not None and value is not False and value != "":
            raise UsageError(f"--{name.replace('_', '-')} can't be used with a list of hosts.")
    if flags.hostfile and flags.hosts is not None:
        raise UsageError("--hosts and --hostfile can't be used together.")
    if flags.hostfile:
        targets = list(map(_from_entry, read_entries(flags.hostfile)))
    else:
        logins = expand(flags.hosts or "", "--hosts")
        targets = [Target(login.rpartition("@")[2], login) for login in logins]

    check_range("the number of hosts to start by ssh", len(targets), 1, _MOST_HOSTS)
    for target in targets:
        check_name("a host's name", target.name)
        if not _LOGIN.fullmatch(target.login.removeprefix("ssh://")) or re.fullmatch(
            r"[^:]*:\d+", target.name
        ):
            raise UsageError(f"{target.login!r} is not a host's name, or USER@NAME.")
    if repeated := [name for name, times in Counter(t.name for t in targets).items() if times > 1]:
        raise UsageError(f"--hosts names {repeated[0]} more than once.")
    return targets


def _from_entry(entry: Entry) -> Target:
    host = entry.host
    login = f"{entry.user}@{host.id}" if entry.user else host.id
    if entry.port:
        login = f"ssh://{login}:{entry.port}"
    return Target(host.id, login, host.devices if entry.has_slots else None, host.topology)


def size_of_job(flags: Flags, hosts: int) -> tuple[int, int]:
    """As in --nnodes."""
    check_range("--spares", flags.spares, 0, hosts - 1)
    fewest, most = flags.nnodes or (hosts - flags.spares,) * 2
    if fewest > hosts and not flags.coordinator:
        raise UsageError(f"--nnodes is {fewest}, but the list has {count(hosts, 'host')}.")
    return fewest, most


def variables_to_pass(exported: Iterable[str]) -> dict[str, str]:
    """The usual ones of the frameworks, and those in --export, which may be NAME=VALUE too."""
    passed = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PASSED_ON) and not name.startswith(_KEPT_BACK)
    }
    for text in exported:
        # A value may have commas of its own. It goes on until the next NAME=.
        for entry in map(str.strip, re.findall(r"[^,=]+=.*?(?=,\w+=|$)|[^,]+", text, re.DOTALL)):
            name, has_value, value = entry.partition("=")
            if not has_value and name not in os.environ:
                raise UsageError(f"--export names {name!r}, which is not set here.")
            if not name.isidentifier():
                raise UsageError(f"--export names {name!r}, which is not a variable's name.")
            passed[name] = value if has_value else os.environ[name]
    return passed
