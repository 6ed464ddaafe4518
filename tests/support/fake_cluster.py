"""The pure core with obedient pretend agents around it, so that a test reads as a story."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace

from meshcoord_coordinator.core.hosts.admission import admit
from meshcoord_coordinator.core.inputs import (
    Attached,
    Detached,
    Received,
    Recovered,
    Tick,
)
from meshcoord_coordinator.core.machine import advance
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.views.status import host_views
from meshcoord_protocol.agent import (
    Halt,
    HostStatus,
    Inspect,
    Join,
    Prepare,
    Stacks,
    Stage,
    Start,
)
from meshcoord_protocol.failure import Exits, Failure, FailureKind
from meshcoord_protocol.job import Host, JobSpec, Phase, Rendezvous, Worker
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.storage import Record

HOST_TIMEOUT = 10
LAST_CALL = 3


class Cluster:
    def __init__(self, nnodes=2, mesh="dp=-1", submission=None, **spec):
        self.spec = JobSpec(nnodes=nnodes, mesh=Mesh.parse(mesh), **{"restart_backoff": 0} | spec)
        self.job = Job(HOST_TIMEOUT, Record("job", "run", 1, self.spec, submission=submission))
        self.now = 0.0
        self.orders = defaultdict(list)
        self.events = []
        # Hosts that don't answer Halt until the test says so.
        self.slow = set()
        # What each host answers to Inspect, if it does.
        self.stacks = {}
        self._statuses = {}
        self._attached = set()
        self._stored = Job(HOST_TIMEOUT, self.job.record)

    @property
    def record(self):
        return self.job.record

    def last(self, host, kind):
        return [order for order in self.orders[host] if isinstance(order, kind)][-1]

    def ranks(self, host):
        return list(self.last(host, Start).assignment.ranks)

    @property
    def planned(self):
        return "".join(slot.host for slot in self.job.plan.slots)

    def join(self, *names, devices=2, agent="", explicit=True, address="10.0.0.1", **host):
        for name in names:
            offered = Host(name, agent or name, devices, address, **host)
            admitted = admit(self.job, Join("job", self.spec, offered, explicit))
            self._attached.add(admitted.id)
            self.apply(Attached(admitted))
        return admitted.id

    def disconnect(self, name, silent_for=0.0):
        """With `silent_for` None, the host closes the stream itself."""
        self._attached.discard(name)
        self.apply(Detached(name, silent_for))

    def lose(self, name):
        """Its agent dies."""
        self.disconnect(name, silent_for=None)
        self.wait(HOST_TIMEOUT)

    def wait(self, seconds):
        until = self.now + seconds
        while self.job.deadline is not None and self.job.deadline <= until:
            self.now = self.job.deadline
            self.apply(Tick())
        self.now = until

    def report(self, name, stage, generation=None, **more):
        generation = self.record.generation if generation is None else generation
        earlier = self._statuses.get((name, generation), HostStatus(generation, stage))
        if workers := more.get("workers"):
            more["initialized"] = all(worker.report for worker in workers)
        status = self._statuses[name, generation] = replace(earlier, stage=stage, **more)
        self.apply(Received(name, status))

    def fail(self, name, kind=FailureKind.EXIT, code=1, lost_peer=False, generation=None, **more):
        generation = self.record.generation if generation is None else generation
        failure = Failure(
            generation, kind, name, self.ranks(name)[0], "it", code, lost_peer, **more
        )
        exits = Exits(victims=(failure.rank,)) if lost_peer else Exits(failed=(failure.rank,))
        self.report(name, Stage.RUNNING, generation, failure=failure, exits=exits)

    def answer(self, name, order):
        """A host's answer to Inspect, if it gives one."""
        return name in self.stacks and Stacks(order.generation, order.number, self.stacks[name])

    def replace_coordinator(self):
        """Only what was committed survives."""
        self.job = deepcopy(self._stored)
        self._attached.clear()
        self.apply(Recovered())

    def apply(self, happened):
        change = advance(self.job, happened, self.now)
        self._commit(change)
        self.events += [note.kind for note in change.events]
        delivered = [(name, order) for name, order in change.orders if name in self._attached]
        for name, order in delivered:
            self.orders[name].append(order)
        for name, order in delivered:
            self._obey(name, order)

    def _commit(self, change):
        stored = self._stored
        stored.record, stored.plan = change.record or stored.record, change.plan or stored.plan
        stored.hosts = {n: host for n, host in (stored.hosts | change.hosts).items() if host}
        live = self.job
        assert (stored.record, stored.plan, stored.hosts) == (live.record, live.plan, live.hosts)

    def _obey(self, name, order):
        match order:
            case Prepare(generation, address):
                rendezvous = Rendezvous(address, 5000 + generation, hosted=True)
                self.report(name, Stage.IDLE, generation, rendezvous=rendezvous)
            case Start(assignment):
                workers = tuple(Worker(local, 1) for local in range(len(assignment.ranks)))
                self.report(name, Stage.RUNNING, assignment.generation, workers=workers)
            case Inspect() if answer := self.answer(name, order):
                self.apply(Received(name, answer))
            case Halt(generation) if name not in self.slow:
                self.report(name, Stage.HALTED, generation)


def running(hosts, **spec):
    cluster = Cluster(**spec)
    cluster.join(*hosts)
    cluster.wait(LAST_CALL)
    assert cluster.record.phase is Phase.RUNNING
    return cluster


def states(cluster):
    return {host.id: host.state.value for host in host_views(cluster.job)}
