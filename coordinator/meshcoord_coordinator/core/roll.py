"""The roll call of one generation: how far each host has got."""

from collections.abc import Iterable

from meshcoord_protocol.agent import HostStatus, Stage


class Roll:
    """It isn't stored. Agents repeat their status when they attach to a new coordinator."""

    def __init__(self, hosts: Iterable[str] = ()) -> None:
        self.statuses: dict[str, HostStatus] = {}
        self.unstarted = set(hosts)
        self.unfinished = set(self.unstarted)
        self.unhalted = set(self.unstarted)

    def hear(self, host: str, status: HostStatus) -> None:
        self.statuses[host] = status
        if status.stage in (Stage.RUNNING, Stage.FINISHED):
            self.unstarted.discard(host)
        if status.stage is Stage.FINISHED:
            self.unfinished.discard(host)
        if status.stage is Stage.HALTED:
            self.unhalted.discard(host)

    def excuse(self, host: str) -> None:
        """Stop waiting for a host that has gone."""
        for waited_for in (self.unstarted, self.unfinished, self.unhalted):
            waited_for.discard(host)
