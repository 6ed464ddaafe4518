"""The real core of a host's snapshots, with notes for bytes. It stands in for `HostSnapshots`."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from meshcoord_agent.core.snapshots.ledger import Ledger
from meshcoord_agent.core.snapshots.machine import SnapshotCore
from meshcoord_agent.core.snapshots.parts import Origin, PartRecord
from meshcoord_protocol.snapshots import Blocks, Copying, Endpoint, RestoreResult
from tests.simulation.disk import SimulatedDisk

_BLOCKS = Blocks((1,), (0,))
_RETAIN_SECONDS = 2.0


@dataclass(eq=False)
class Part(PartRecord):
    # What each local rank wrote.
    contents: dict = field(default_factory=dict)


class SimulatedSnapshots:
    def __init__(self, cluster, host):
        self.ledger = Ledger()
        self.core = SnapshotCore(self.ledger, host.said.append)
        self._cluster, self._clock, self._host = cluster, cluster.clock, host
        self._endpoint = Endpoint("10.0.0.1", 1, host.offer.agent_id.encode())
        self._is_used, self._told = cluster.spec.has_snapshot_dir, None
        # By peer: the latest snapshots that it has got. And those that are being sent one.
        self._copied, self._sending = defaultdict(list), set()
        self._checksums = 0
        self._waiting = []
        self.disk = None
        if cluster.spec.has_snapshot_dir:
            self.disk = SimulatedDisk(cluster, host, self.ledger, self._changed)

    # As the agent's shell calls it.

    def on_welcome(self):
        self._told = None
        self._changed()

    def on_generation_opened(self, assignment):
        self.core.on_generation_opened(assignment)
        self._waiting.clear()

    def on_generation_closed(self, counters):
        self.core.on_generation_closed(counters)
        self._changed()

    def on_order(self, order):
        self._is_used = True
        self.core.on_order(order)
        self._changed()

    def hand_over(self, done, to_peer):
        def send():
            for peer in self._living(self.core.order.peers)[:1] if to_peer else ():
                for part in self.ledger.to_hand_over():
                    peer.finish_copy(peer.begin_copy(part), part)
            done()

        self._clock.after(0.1, self._when, lambda: not self._checksums, send)

    # For workers.

    def take(self, local_rank, step, turn, content, done):
        self._is_used = True
        taking = self.core.taking
        key, is_first = taking.enter(local_rank, step, turn)
        if is_first:
            self._drop(self.ledger.replaced_by_own(is_short=False))
            self.ledger.add(Part(key, Origin.OWN, len(self.core.assignment.ranks)))
        part = self.ledger.parts.get(key)

        def commit():
            if part and not part.is_dropped and taking is self.core.taking:
                part.contents[local_rank] = content
                assert taking.commit(part, local_rank, self._clock.now)
                self._checksums += 1
                self._clock.after(0.005, self._checksummed, part, local_rank)

        self._changed()
        self._clock.after(0.02, done, commit)

    def skip(self, local_rank, skip, done):
        self._is_used, deadline = True, self._clock.now + _RETAIN_SECONDS
        if self.core.on_skip(local_rank, skip) and self.core.assignment.hosts > 1:
            self._clock.at(deadline, self._changed)
            self._when(lambda: self._is_retaining or self._clock.now >= deadline, done)
        else:
            self._changed()
            done()

    def find(self, local_rank, done):
        def begin():
            self.core.on_restore(local_rank)
            call = self.core.call
            self._when(lambda: call.offer, lambda: done(call.offer))

        self._is_used = True
        self._when(lambda: not self._checksums, begin)

    def on_result(self, snapshot, parts):
        assignment = self.core.assignment
        for part in parts:
            is_ours = (part.id.host_rank, part.id.hosts) == (assignment.host_rank, assignment.hosts)
            if is_ours and not ((held := self.ledger.parts.get(part.id)) and held.is_whole):
                self._drop([held] if held else [])
                self.ledger.add(_whole_copy(part, Origin.FETCHED))
        self.core.on_result(RestoreResult(snapshot), ())
        self._changed()

    # For other hosts.

    def begin_copy(self, part):
        if (held := self.ledger.parts.get(part.id)) and held.is_whole:
            return held
        self._drop([*self.ledger.replaced_by_copy(part.id, is_short=False), *[held] * bool(held)])
        self.ledger.add(copy := replace(_whole_copy(part, Origin.COPY), is_whole=False))
        copy.is_retained = part.is_retained
        self._changed()
        return copy

    def finish_copy(self, copy, part):
        copy.is_whole = not copy.is_dropped
        self._changed()

    @property
    def _is_retaining(self):
        return isinstance(self.core.order, Copying) and self.core.order.retain

    def _checksummed(self, part, local_rank):
        self._checksums -= 1
        part.blocks[local_rank] = _BLOCKS
        self.core.on_checksummed(part)
        self._drop(self.ledger.outlived())
        self._changed()

    def _drop(self, parts):
        for part in parts:
            self.ledger.remove(part)

    def _living(self, peers):
        agents = {peer.endpoint.secret.decode() for peer in peers}
        return [h.snapshots for h in self._cluster.living_hosts if h.offer.agent_id in agents]

    def _copy_to(self, peer):
        copied = self._copied[peer]
        if peer in self._sending or not (part := self.ledger.next_to_copy(max(copied or [None]))):
            return
        self._sending.add(peer)
        part.senders += 1
        copy = peer.begin_copy(part)

        def arrive():
            self._sending.remove(peer)
            part.senders -= 1
            if self._host.is_alive and not part.is_dropped:
                self._copied[peer] = [*copied[-1:], part.id.snapshot]
                peer.finish_copy(copy, part)
            self._changed()

        self._clock.after(0.01, arrive)

    def _when(self, condition, action):
        self._waiting.append((condition, action))
        self._changed()

    def _changed(self):
        if not (self._is_used and self._host.is_alive):
            return
        order = self.core.order
        for peer in self._living(order.peers) if order else ():
            self._copy_to(peer)
        latest = self.ledger.status([each for each in self._copied.values() if each])
        holdings = replace(self.core.holdings(), endpoint=order and self._endpoint, latest=latest)
        holdings = replace(holdings, disk=self.disk and self.disk.report)
        if holdings != self._told:
            self._told = holdings
            self._host.send(holdings)
        while ready := next((each for each in self._waiting if each[0]()), None):
            self._waiting.remove(ready)
            ready[1]()


def _whole_copy(part, origin):
    blocks, contents = dict(part.blocks), dict(part.contents)
    return Part(part.id, origin, part.ranks, blocks, is_whole=True, contents=contents)
