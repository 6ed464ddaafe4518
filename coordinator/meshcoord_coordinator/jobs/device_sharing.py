"""Which of a machine's accelerators an agent gets, when other agents may be using some."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.job import Host
from meshcoord_protocol.text import count


@dataclass(frozen=True)
class Holder:
    job: str
    host: str
    # If not, it is about to be lost, or to come back.
    in_contact: bool


def grant(host: Host, holder_of: Callable[[str], Holder | None]) -> Host:
    """The host, with only the accelerators that it is to use: free ones, healthy if possible."""
    if not host.accelerators:
        return host
    held: dict[Holder, list[int]] = {}
    free = []
    for accelerator in host.accelerators:
        if holder := holder_of(accelerator.id):
            held.setdefault(holder, []).append(accelerator.index)
        else:
            free.append(accelerator)
    if not held and len(free) == host.devices:
        return host
    if len(free) >= host.devices:
        best = sorted(free, key=lambda accelerator: bool(accelerator.fault))[: host.devices]
        return replace(host, accelerators=tuple(sorted(best, key=lambda a: a.index)))

    holders = "; ".join(
        f"job {holder.job} holds {', '.join(map(str, indices))} as host {holder.host}"
        for holder, indices in held.items()
    )
    shortage = (
        f"host {host.id} wants {count(host.devices, 'accelerator')}, and {len(free)} of its "
        f"{len(host.accelerators)} are free: {holders}."
    )
    if not all(holder.in_contact for holder in held):
        raise Unavailable(f"{shortage} A holder that stays out of contact will lose them.")
    fewer = f"ask for --devices-per-host {len(free)}, " if free and not host.tpu else ""
    raise UsageError(f"{shortage}\nWait for them, {fewer}or use `coordinator stop`.")
