"""The hosts of a launch, and what each is given."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from meshcoord_agent.config.flags import Flags
from meshcoord_common.schedulers.hostfile import Entry, read_entries
from meshcoord_common.schedulers.hostlist import expand
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import check_name, check_range
from meshcoord_protocol.text import count

# Each is an ssh process, a thread and several descriptors.
_MOST_HOSTS = 512
# Nothing that ssh could take for an option, or a ProxyCommand's shell for syntax.
_LOGIN = re.compile(r"(\w[\w.-]*@)?\w[\w.:-]*", re.ASCII)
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
