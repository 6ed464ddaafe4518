"""The real coordinator's core and store schema, with a dict for a store."""

from math import inf

from meshcoord_coordinator.core import inputs
from meshcoord_coordinator.core.hosts.admission import admit
from meshcoord_coordinator.core.machine import advance
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.stores import schema
from meshcoord_protocol.agent import Join, Refusal, Welcome
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.storage import Record
from tests.simulation.clock import Timer

HOST_TIMEOUT = 3.0


class SimulatedCoordinator:
    def __init__(self, cluster):
        self.job = Job(HOST_TIMEOUT, Record("job", "run", 1, cluster.spec))
        self.is_up = True
        self.events = []
        self._cluster = cluster
        self._term = 1
        self._store = dict(schema.writes("run", self.job.record))
        self._streams = {}
        self._timer = Timer(cluster.clock, lambda: self.apply(inputs.Tick()))

    def receive(self, stream, message):
        self._cluster.transcript.sent_up(stream.host, message)
        if isinstance(message, Join):
            self._join(stream, message)
        elif self._streams.get(stream.host.name) is stream:
            self.apply(inputs.Received(stream.host.name, message))

    def on_stream_end(self, stream, silent_for):
        if self._streams.get(stream.host.name) is stream:
            del self._streams[stream.host.name]
            self.apply(inputs.Detached(stream.host.name, silent_for))

    def apply(self, happened):
        before = self.job.record
        change = advance(self.job, happened, self._cluster.clock.now)
        if change.record or change.plan or change.hosts or change.values:
            parts = change.record, change.plan, change.hosts
            self._store |= schema.writes("run", *parts, values=change.values)
        self.events += change.events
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

    def recover(self):
        """Load the job as a new coordinator would. Stores differ in the order of their keys."""
        entries = [(key, value) for key, value in self._store.items() if value is not None]
        if random := self._cluster.clock.random:
            random.shuffle(entries)
        else:
            entries.sort()
        [run], old = schema.read_runs(dict(entries)), self.job
        assert (run.record, run.plan, run.hosts) == (old.record, old.plan, old.hosts)
        self.job = Job(HOST_TIMEOUT, run.record, run.plan, run.hosts, run.values)
        self.is_up = True
        self._term += 1
        self.apply(inputs.Recovered())

    def _join(self, stream, join):
        try:
            host = admit(self.job, join)
        except UsageError as refusal:
            self._cluster.rules.on_refused(join.host, refusal)
            if join.run_id:
                stream.down(Refusal(str(refusal)))
            stream.end(refusal)
            return
        self._cluster.rules.on_admitted(host)
        if replaced := self._streams.get(host.id):
            replaced.is_open = False
        self._streams[host.id] = stream
        stream.down(Welcome("run", host.id, self._term))
        self.apply(inputs.Attached(host))
