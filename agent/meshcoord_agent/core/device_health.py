"""When the accelerators are checked for faults, and what the coordinator is told of those."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from meshcoord_agent.core.effects import CheckHealth
from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_protocol.agent import Health, HostStatus
from meshcoord_protocol.job import Accelerator

_EVERY_SECONDS = 60.0
_SILENT = f"its driver has not answered for {_EVERY_SECONDS:g} s"


class DeviceHealth:
    def __init__(self, offered: tuple[Accelerator, ...], now: float) -> None:
        self.deadline = now + _EVERY_SECONDS if offered else NEVER
        self._offered = offered
        self._is_asking = False
        self._faults_at_join = _faults(offered)
        # None for as long as Join has said it all, which saves most hosts a message.
        self._unhealthy: tuple[Accelerator, ...] | None = None

    def proceed(self, reaction: Reaction) -> None:
        if reaction.now >= self.deadline:
            if self._is_asking:
                self._unhealthy = tuple(replace(each, fault=_SILENT) for each in self._offered)
            self.deadline, self._is_asking = reaction.now + _EVERY_SECONDS, True
            reaction.do(CheckHealth())

    def on_checked(self, unhealthy: tuple[Accelerator, ...] | None) -> None:
        self._is_asking = False
        if unhealthy is None:
            return
        if self._unhealthy is not None or _faults(unhealthy) != self._faults_at_join:
            self._unhealthy = unhealthy

    def add_to(self, status: HostStatus) -> HostStatus:
        if self._unhealthy is None:
            return status
        return replace(status, health=Health(self._unhealthy))


def _faults(accelerators: Iterable[Accelerator]) -> dict[str, str]:
    return {each.id: each.fault for each in accelerators if each.fault}
