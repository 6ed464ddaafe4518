"""The real core of a host's snapshots, with notes for bytes. It stands in for `HostSnapshots`."""

from dataclasses import dataclass, field, replace

from meshcoord_agent.core.snapshots.ledger import Ledger
from meshcoord_agent.core.snapshots.machine import SnapshotCore
from meshcoord_agent.core.snapshots.parts import Origin, PartRecord
from meshcoord_agent.core.snapshots.protection import TROUBLE_SECONDS
from meshcoord_protocol.snapshots import Blocks, Copying, Endpoint, RestoreResult
from tests.simulation.clock import Timer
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
        # How many parts fit in its memory, and the most that it has held.
        self.room, self.most_held = 100, 0
        self._cluster, self._clock, self._host = cluster, cluster.clock, host
        self._costs, self._protection = cluster.script.costs, self.core.protection
        self._endpoint = Endpoint("10.0.0.1", 1, host.offer.agent_id.encode())
        self._is_used, self._told = cluster.spec.has_snapshot_dir, None
        # By peer, the part that it is being sent. By neighbour, what it was last told, and when.
        self._sending, self._standings = {}, {}
        self._unlike = set()
        self._timer = Timer(cluster.clock, self._changed)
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

    def on_halt(self):
        self.core.is_halting = True

    def on_generation_closed(self, counters):
        self.core.on_generation_closed(counters)
        self._changed()

    def on_order(self, order):
        self._is_used = True
        self.core.on_order(order)
        self._changed()

    def hand_over(self, done, to_peer):
        def send():
            for _, other in self._living(self.core.order.peers)[:1] if to_peer else ():
                for part in self.ledger.to_hand_over():
                    other.finish_copy(other.begin_copy(part, self.ledger.settled)[0])
            done()

        self._clock.after(0.1, self._when, lambda: not self._checksums, send)

    # For workers.

    def take(self, local_rank, step, turn, content, done):
        self._is_used = True
        taking = self.core.taking
        key, is_first = taking.enter(local_rank, step, turn)
        is_short = bool(self.ledger.free_slots) and len(self.ledger.parts) >= self.room
        can_wait, ranks = (
            not self._cluster.script.waits_for_snapshots,
            len(self.core.assignment.ranks),
        )
        if is_first and not self.core.leaves_out(key, can_wait, is_short, self._clock.now):
            self._drop(self.ledger.replaced_by_own(is_short))
            self.ledger.add(Part(key, Origin.OWN, ranks))
        part = self.ledger.parts.get(key)

        def commit():
            if part and not part.is_dropped and taking is self.core.taking:
                part.contents[local_rank] = content
                assert taking.commit(part, local_rank, self._costs.size // ranks, self._clock.now)
                self._checksums += 1
                self._clock.after(self._costs.checksum, self._checksummed, part, local_rank)
                self._changed()

        self._changed()
        self._clock.after(self._costs.write if part else 0.001, done, commit)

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

    def begin_copy(self, part, settled):
        """Returns the copy, and whether its memory is new."""
        if (held := self.ledger.parts.get(part.id)) and held.is_whole:
            return held, False
        replaced = self.ledger.replaced_by_copy(part.id, settled, is_short=False)
        if not replaced and len(self.ledger.parts) >= self.room:
            self._drop(self.ledger.by_worth()[:1])
        self._drop([*replaced, *[held] * bool(held)])
        self.ledger.add(copy := replace(_whole_copy(part, Origin.COPY), is_whole=False))
        copy.is_retained = part.is_retained
        self._changed()
        return copy, not replaced

    def finish_copy(self, copy):
        copy.is_whole = not copy.is_dropped
        self._changed()

    def hear(self, standing):
        self._protection.hear(standing, self._clock.now)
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
        agents = {host.offer.agent_id: host.snapshots for host in self._cluster.living_hosts}
        named = ((peer, agents.get(peer.endpoint.secret.decode())) for peer in peers)
        return [(peer, other) for peer, other in named if other]

    def _copy_to(self, peer, other):
        sent, _ = self._sending.get(peer, (None, None))
        if sent and self.ledger.is_needed(sent) and not sent.is_dropped:
            return
        self._sending.pop(peer, None)
        if not (part := self._protection.next_to_copy(peer)):
            return
        # Until a sender knows that the peer's own parts are unlike ours, it waits for checksums.
        if peer not in self._unlike and not part.is_whole:
            return
        self._sending[peer] = part, None
        copy, is_new = other.begin_copy(part, self.ledger.settled)
        sending = self._sending[peer] = part, copy
        self._protection.on_accepted(peer, part)

        def arrive():
            if self._sending.get(peer) is sending and self._host.is_alive:
                del self._sending[peer]
                if other._host.is_alive and not copy.is_dropped:
                    part.copied_to.add(peer)
                    self._unlike.add(peer)
                    other.finish_copy(copy)
                self._changed()

        seconds = max(self._costs.transfer, self._costs.allocation * is_new)
        self._clock.after(seconds, self._when, lambda: part.is_whole or part.is_dropped, arrive)

    def _tell_neighbours(self, neighbours):
        """Returns when they are next due to hear from us."""
        standing, now, pause = self._protection.standing, self._clock.now, TROUBLE_SECONDS / 3
        for peer, other in self._living(neighbours) if standing else ():
            told, due_at, arrival = self._standings.get(peer, (None, 0, 0))
            if told != standing or now >= due_at:
                arrival = max(arrival, now + self._clock.duration(0.001))
                self._standings[peer] = standing, now + pause, arrival
                self._clock.at(arrival, other.hear, standing)
        return min([now + pause, *(due for _, due, _ in self._standings.values() if due > now)])

    def _when(self, condition, action):
        self._waiting.append((condition, action))
        self._changed()

    def _changed(self):
        if not (self._is_used and self._host.is_alive):
            return
        self.most_held = max(self.most_held, len(self.ledger.parts))
        self._protection.review(self._clock.now)
        if order := self.core.order:
            for peer, other in self._living(order.peers):
                self._copy_to(peer, other)
            self._timer.set(min(self._protection.deadline, self._tell_neighbours(order.neighbours)))
        holdings = replace(self.core.holdings(), endpoint=order and self._endpoint)
        holdings = replace(holdings, disk=self.disk and self.disk.report)
        if holdings != self._told:
            self._told = holdings
            self._host.send(holdings)
        while ready := next((each for each in self._waiting if each[0]()), None):
            self._waiting.remove(ready)
            ready[1]()


def _whole_copy(part, origin):
    sizes, blocks, contents = dict(part.sizes), dict(part.blocks), dict(part.contents)
    return Part(part.id, origin, part.ranks, sizes, blocks, is_whole=True, contents=contents)
