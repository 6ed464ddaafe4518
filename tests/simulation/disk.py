"""A host's share of the coordinator's rounds, with a dict for a folder, in place of `HostDisk`.

It has no time limit of its own, so a round that the coordinator forgets keeps the job from ending.
"""

from dataclasses import replace

from meshcoord_protocol.agent import Welcome
from meshcoord_protocol.job import Outcome
from meshcoord_protocol.snapshots import DiskOrder, DiskReport, OnDisk, PartId

_WRITE_SECONDS = 0.4


class Folder:
    def __init__(self):
        # By round, the parts that are written.
        self.drafts = {}
        self.newest = None


class SimulatedDisk:
    def __init__(self, cluster, host, ledger, changed):
        self.report = DiskReport()
        self._cluster, self._host, self._ledger, self._changed = cluster, host, ledger, changed
        self._may_go = False
        ledger.spare_slots = 1

    def on_order(self, order):
        if not isinstance(order, Welcome | Outcome | DiskOrder):
            return
        if isinstance(order, DiskOrder) and order.round:
            self._ledger.for_disk = order
            self._cluster.clock.after(_WRITE_SECONDS, self._write, order)
            return
        self._may_go |= isinstance(order, Outcome) or getattr(order, "may_leave", False)
        if self._ledger.for_disk:
            self._end(has_failed=True)

    def finish(self, done):
        if self._may_go or not (self._host.stream and self._host.core.is_leaving):
            done()
        elif self._host.is_alive:
            self._cluster.clock.after(0.1, self.finish, done)

    def _write(self, order):
        if order is not self._ledger.for_disk or not self._host.is_alive:
            return
        parts = {part.id for part in self._ledger.whole() if self._ledger.is_for_disk(part.id)}
        folder = self._cluster.folder
        (written := folder.drafts.setdefault(order.round, set())).update(parts)
        if len(parts) < len(order.host_ranks):
            self._end(has_failed=True)
        elif self._cluster.script.disk_is_full:
            self._end(has_failed=True, why="the disk is full")
        elif 0 not in order.host_ranks:
            self._end(has_failed=False)
        elif len(written) < order.hosts:
            self._cluster.clock.after(0.1, self._write, order)
        else:
            [folder.newest] = {part.snapshot for part in written}
            on_disk = OnDisk(PartId(folder.newest, 0, order.hosts), "folder", 0.0)
            self.report = replace(self.report, snapshots=(on_disk,))
            self._end(has_failed=False)

    def _end(self, has_failed, why=""):
        order, self._ledger.for_disk = self._ledger.for_disk, None
        self.report = replace(self.report, round=order.round, has_failed=has_failed, why=why)
        self._changed()
