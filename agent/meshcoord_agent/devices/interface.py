"""What the agent needs to know about a kind of device."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from meshcoord_protocol.job import Accelerator, Assignment, DeviceKind, Host


class Absence(NamedTuple):
    """Why a search has found no device."""

    why: str
    # There are some, and the user hasn't hidden them.
    has_hardware: bool = False
    # They are meant for us, but their driver doesn't work.
    is_broken: bool = False


class Inventory(Protocol):
    kind: DeviceKind
    # Its version, if there is one to compare.
    driver: str
    # Variables for every worker, unless the user has set them.
    defaults: dict[str, str]
    # The names that `variables` may set.
    per_worker: Collection[str]
    # CUDA's compute capability, if all the devices have the same.
    capability: Sequence[int] | None

    def offer(self, host: Host, wanted: int | None) -> Host:
        """The host with its devices filled in: `wanted` of them, or all."""

    def variables(self, assignment: Assignment, local_rank: int) -> dict[str, str]:
        """What makes a worker use the devices that it was given."""

    def unhealthy(self) -> tuple[Accelerator, ...] | None:
        """Every device that has a fault now, or None if that can't be known. It may block."""

    def busy(self) -> Collection[int] | None:
        """The devices that are at work, or None if that can't be known. It may block."""


class Cpus:
    kind = DeviceKind.CPU
    driver = ""
    per_worker: Collection[str] = ()
    capability: Sequence[int] | None = None

    def __init__(self) -> None:
        self.defaults: dict[str, str] = {}

    def offer(self, host: Host, wanted: int | None) -> Host:
        return replace(host, devices=1 if wanted is None else wanted)

    def variables(self, assignment: Assignment, local_rank: int) -> dict[str, str]:
        return {}

    def unhealthy(self) -> tuple[Accelerator, ...]:
        return ()

    def busy(self) -> tuple[int, ...]:
        return ()
