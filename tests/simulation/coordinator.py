"""The real coordinator's core and store schema, with a dict for a store."""

from math import inf

from meshcoord_coordinator.core import catch_up, inputs
from meshcoord_coordinator.core.decided_values import reconcile
from meshcoord_coordinator.core.hosts.admission import admit, order_to_leave
from meshcoord_coordinator.core.machine import advance
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.stores import schema
from meshcoord_protocol.agent import Join, Welcome
from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.job import Phase
from meshcoord_protocol.storage import Record
from tests.simulation.clock import Timer

HOST_TIMEOUT = 3.0


class SimulatedCoordinator:
    def __init__(self, cluster):
        self.job = Job(HOST_TIMEOUT, Record("job", "run", 1, cluster.spec))
        self.is_up = True
        self.events = []
        self._cluster = cluster
        self.backup = None
        self._term = 1
        self._running_since = inf
        self._store = dict(schema.writes("run", self.job.record))
        self._streams = {}
        self._timer = Timer(cluster.clock, lambda: self.apply(inputs.Tick()))

    def receive(self, stream, message):
        self._cluster.transcript.sent_up(stream.host, message)
        if isinstance(message, Join):
            self._join(stream, message)
        elif self._streams.get(stream.host.name) is stream:
            self.apply(inputs.Received(stream.host.name, message))

    def on_stream_end(self, stream, silent_for, is_proxied=False):
        if self._streams.get(stream.host.name) is stream:
            del self._streams[stream.host.name]
            self.apply(inputs.Detached(stream.host.name, silent_for, is_proxied))

    def apply(self, happened):
        before = self.job.record
        change = advance(self.job, happened, self._cluster.clock.now)
        if change.record or change.plan or change.hosts or change.values:
            parts = change.record, change.plan, change.hosts
            self._store |= schema.writes("run", *parts, values=change.values)
        self.events += change.events
        if self.job.record.phase is not before.phase and self.job.record.phase is Phase.RUNNING:
            self._running_since = self._cluster.clock.now
        self._cluster.transcript.logged(change.events)
        self._cluster.rules.after_change(before, change)
        for name, order in change.orders:
            if name in self._streams:
                self._streams[name].down(order)
        self._timer.set(inf if self.job.deadline is None else self.job.deadline)

    def crash(self):
        self.is_up = False
        self._streams.clear()
        self._timer.set(inf)

    def take_backup(self):
        self.backup = dict(self._store)

    def recover(self, from_backup=False):
        """Load the job as a new coordinator would. Stores differ in the order of their keys."""
        if from_backup:
            self._store = dict(self.backup)
            self._cluster.rules.on_restored()
        entries = [(key, value) for key, value in self._store.items() if value is not None]
        if random := self._cluster.clock.random:
            random.shuffle(entries)
        else:
            entries.sort()
        [run], old = schema.read_runs(dict(entries)), self.job
        assert from_backup or (run.record, run.plan, run.hosts) == (old.record, old.plan, old.hosts)
        self.job = Job(HOST_TIMEOUT, run.record, run.plan, run.hosts, run.values)
        self.is_up = True
        self._term += 1
        self.apply(inputs.Recovered(max(0.0, self._cluster.clock.now - self._running_since)))

    def _join(self, stream, join):
        try:
            if catch_up.is_behind(self.job, join.known):
                self.apply(inputs.Claimed(admit(self.job, join), join.known))
            if self.job.catch_up or (self.job.disk.outcome and not self.job.is_member(join.host)):
                stream.end(Unavailable("the coordinator takes no host now."))
                return
            host = admit(self.job, join)
        except UsageError as refusal:
            self._cluster.rules.on_refused(join.host, refusal)
            if order := order_to_leave(join, refusal):
                stream.down(order)
            stream.end(refusal)
            return
        self._cluster.rules.on_admitted(host)
        if replaced := self._streams.get(host.id):
            replaced.end(Unavailable("the coordinator closed the stream."))
        self._streams[host.id] = stream
        stream.down(Welcome("run", host.id, self._term))
        self.apply(inputs.Attached(host))
        for order in reconcile(self.job, join):
            stream.down(order)
