"""The kernel's limits on a server to which every host or rank of a job connects."""

from __future__ import annotations

import resource
from collections.abc import Iterator
from pathlib import Path

_SYSCTL = Path("/proc/sys")
# For the files that any process has open.
_OTHER_FILES = 64


def too_low(server: str, clients: int, connections: int, hosts: int) -> Iterator[str]:
    """A warning for each limit that is too low for clients that all connect at once."""
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= files < (needed := connections + _OTHER_FILES):
        yield (
            f"{server} may need {needed} open files, and the hard limit on its machine is "
            f"{files}. Raise it with `ulimit -Hn`, or LimitNOFILE under systemd."
        )
    for name, needed, effect in (
        ("net.core.somaxconn", clients, "connections will be dropped and tried again"),
        ("net.netfilter.nf_conntrack_max", connections, "connections will fail"),
        ("net.ipv4.neigh.default.gc_thresh3", hosts, "hosts on its subnet will lose contact"),
    ):
        if (limit := _sysctl(name)) is not None and 0 < limit < needed:
            yield (
                f"{name} is {limit} where {server} runs, so {effect}. "
                f"Raise it there: sysctl -w {name}={2 ** needed.bit_length()}"
            )


def _sysctl(name: str) -> int | None:
    """None if its module isn't loaded, or a container hides it."""
    try:
        return int(_SYSCTL.joinpath(*name.split(".")).read_text(encoding="ascii"))
    except OSError:
        return None
