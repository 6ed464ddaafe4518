"""The pure core under a seeded storm of faults, with every rule checked at every input.

    python -m tests.coordinator.simulation 10000

Messages are delayed, but stay in order on one stream, and are lost with it. Old ones are replayed.
"""

import sys
from collections import Counter, deque
from copy import deepcopy
from dataclasses import replace
from random import Random

from meshcoord_coordinator.core import inputs, state
from meshcoord_coordinator.core.admission import admit
from meshcoord_coordinator.core.machine import advance
from meshcoord_coordinator.core.wait_reasons import reason
from meshcoord_protocol import agent as wire
from meshcoord_protocol.agent import HostStatus, Join, Stage
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import Activity, Exits, Failure, FailureKind, Stack
from meshcoord_protocol.job import Host, JobSpec, Layout, Outcome, Phase, Rendezvous, Worker
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.storage import Record

HOST_TIMEOUT, DEVICES = 10, 2


class Agent:
    def __init__(self, host):
        self.host = host
        self.status = HostStatus(0, Stage.IDLE)
        self.assignment = self.outcome = self.was_lost_in = None
        self.steps = 0
        self.is_attached = self.is_halting = False
        self.inbox, self.outbox, self.said = deque(), deque(), []

    @property
    def has_workers(self):
        return self.status.stage is Stage.RUNNING

    def say(self, **changes):
        self.status = replace(self.status, **changes)
        self.send(self.status)

    def send(self, news):
        self.said.append(news)
        if self.is_attached:
            self.outbox.append(news)

    def obey(self, order):
        status = self.status
        fresh = {"leaving": status.leaving}
        match order:
            case Outcome():
                self.outcome = order
            case wire.Wait() if self.has_workers:
                self.say(stage=Stage.HALTED)
            case wire.Prepare(generation, address):
                self.status = HostStatus(generation, Stage.IDLE, **fresh)
                self.say(rendezvous=Rendezvous(address, 5000 + generation, True))
            case wire.Start(given) if given != self.assignment and not status.leaving:
                assert not self.assignment or given.generation > self.assignment.generation
                self.assignment, self.steps, self.is_halting = given, 0, False
                self.status = HostStatus(given.generation, Stage.RUNNING, **fresh)
                self.say(workers=tuple(Worker(local, 1) for local in range(DEVICES)))
            case wire.Halt(generation, _, stop_at):
                if generation != status.generation or not self.has_workers:
                    if generation != status.generation:
                        self.status = HostStatus(generation, Stage.HALTED, **fresh)
                    return self.say(stage=Stage.HALTED)
                if status.held_at is None and order.urgency is wire.Urgency.GRACEFUL:
                    self.say(held_at=self.steps)
                if stop_at and self.status.held_at is not None:
                    assert stop_at > self.steps, "a rank has already passed the step to stop at"
                self.is_halting = stop_at is not None or order.urgency > wire.Urgency.GRACEFUL
            case wire.Inspect(generation, number):
                ranks = tuple(self.assignment.ranks) if self.assignment else ()
                self.send(wire.Stacks(generation, number, (Stack(ranks, (), Activity.BUSY),)))
        return None


class Simulation:
    def __init__(self, seed):
        self.random = random = Random(seed)
        most = random.randint(1, 5)
        self.spec = JobSpec(
            nnodes=most,
            min_nodes=random.choice([None, random.randint(1, most)]),
            mesh=Mesh.parse("dp=-1,tp=4" if most % 2 == 0 and random.random() < 0.5 else "dp=-1"),
            spares=random.randint(0, 2),
            max_restarts=random.choice([0, 3, 100, 100]),
            join_timeout=120,
            hang_timeout=30,
        )
        self.job = state.Job(HOST_TIMEOUT, Record("job", "run", 1, self.spec))
        self.stored = deepcopy(self.job)
        self.now = 0.0
        self.agents = []
        self.holders = {}
        self.events = Counter()

    def run(self):
        for _ in range(self.spec.nnodes + self.spec.spares):
            self.new_host()
        calm = [self.deliver] * 60 + [self.work] * 12 + [self.pass_time] * 3 + [self.reconnect] * 4
        faults = [
            *(self.new_host, self.new_host, self.crash_worker, self.kill_host, self.break_stream),
            *(self.signal_host, self.stall, self.operate, self.fail_over, self.replay, self.finish),
        ]
        for _ in range(self.random.randint(50, 600)):
            self.random.choice(calm + faults)()
        self.settle()
        return self.events

    # The coordinator.

    def apply(self, happened):
        job, before = self.job, self.job.record
        change = advance(job, happened, self.now)
        self.events.update(note.kind for note in change.notes)
        self.commit(change)
        assert job.record.generation >= before.generation
        assert before.restarts <= job.record.restarts <= self.spec.max_restarts
        assert not before.outcome or job.record == before
        assert job.record.phase is Phase.RUNNING or reason(job), "it waits, and doesn't say why"
        assert job.deadline is None or job.deadline >= self.now
        for host, order in change.orders:
            self.check_order(host, order)
            for agent in self.agents:
                if agent.is_attached and agent.host.id == host:
                    agent.inbox.append(order)
        return change

    def commit(self, change):
        stored, job = self.stored, self.job
        stored.record, stored.plan = change.record or stored.record, change.plan or stored.plan
        stored.hosts = {n: host for n, host in (stored.hosts | change.hosts).items() if host}
        assert (stored.record, stored.plan, stored.hosts) == (job.record, job.plan, job.hosts)

    def check_order(self, host, order):
        if isinstance(order, wire.Start):
            given, holder = order.assignment, self.job.hosts[host].agent_id
            assert self.spec.fewest_hosts <= given.hosts <= self.spec.nnodes
            for rank in given.ranks:
                first_holder = self.holders.setdefault((given.generation, rank), holder)
                assert first_holder == holder, f"rank {rank} is held twice"
            for other in self.agents:
                if other.has_workers and other.status.generation < given.generation:
                    gone = not self.knows(other) or other.was_lost_in == other.status.generation
                    assert gone, f"{other.host.id} is in contact, and runs an old generation"

    # Things that go well.

    def deliver(self):
        if agent := self.pick(lambda a: a.inbox or a.outbox):
            if agent.inbox and (not agent.outbox or self.random.random() < 0.5):
                agent.obey(agent.inbox.popleft())
            else:
                self.apply(inputs.Received(agent.host.id, agent.outbox.popleft()))
            is_leaving = agent.status.leaving and not agent.has_workers and not agent.outbox
            if agent.outcome or is_leaving:
                self.kill_host(agent)

    def work(self, agent=None):
        if agent := agent or self.pick(lambda a: a.has_workers):
            if agent.is_halting:
                agent.say(stage=Stage.HALTED)
            elif agent.status.held_at is None:
                agent.steps += 1

    def finish(self, agent=None):
        if agent := agent or self.pick(lambda a: a.has_workers and not a.status.failure):
            stage = (
                Stage.HALTED
                if agent.is_halting or agent.status.held_at is not None
                else Stage.FINISHED
            )
            agent.say(stage=stage, finished=True, stalled=False)

    def pass_time(self, seconds=None):
        until = self.now + (seconds or self.random.choice([0.1, 1, 4, 11]))
        for _ in range(1000):
            if self.job.deadline is None or self.job.deadline > until:
                self.now = until
                return
            self.now = self.job.deadline
            self.apply(inputs.Tick())
        raise AssertionError("the job asks for ticks, and does nothing with them")

    def new_host(self):
        name = self.random.choice("abcdefghijkl")
        place = self.random.choice(["z/1", "z/2", "y/1"])
        agent = Agent(Host(name, f"agent-{self.random.random()}", DEVICES, "10.0.0.1", "", place))
        self.agents.append(agent)
        self.reconnect(agent)

    def reconnect(self, agent=None):
        if not (agent := agent or self.pick(lambda a: not a.is_attached)):
            return None
        host = agent.host
        if agent.has_workers and not self.knows(agent):
            agent.was_lost_in = agent.status.generation
        try:
            admit(self.job, Join("job", self.spec, host, id_is_explicit=True))
        except UsageError:
            return self.agents.remove(agent)
        for other in self.agents:
            if other is not agent and other.host.id == host.id:
                other.is_attached = False
                other.inbox.clear(), other.outbox.clear()
        agent.is_attached = True
        self.apply(inputs.Attached(host))
        return agent.say()

    # Things that don't.

    def crash_worker(self):
        if agent := self.pick(lambda a: a.has_workers and not a.status.failure):
            rank, victim = agent.assignment.ranks[0], self.random.random() < 0.4
            failure = Failure(agent.status.generation, FailureKind.EXIT, "", rank, "x", 1, victim)
            agent.say(
                failure=failure, exits=Exits((), (rank,)) if victim else Exits(failed=(rank,))
            )

    def break_stream(self, agent=None):
        if (agent := agent or self.pick(lambda a: a.is_attached)) and agent.is_attached:
            agent.is_attached = False
            agent.inbox.clear(), agent.outbox.clear()
            self.apply(inputs.Detached(agent.host.id, self.random.choice([None, 2.5])))

    def kill_host(self, agent=None):
        if agent := agent or self.pick(lambda a: True):
            self.agents.remove(agent)
            self.break_stream(agent)

    def signal_host(self):
        if agent := self.pick(lambda a: a.is_attached):
            agent.say(leaving=True)

    def stall(self):
        if agent := self.pick(lambda a: a.has_workers):
            agent.say(stalled=not agent.status.stalled)

    def operate(self):
        requests = [inputs.RestartRequested(Layout()), inputs.StacksRequested()] * 4
        requests += [inputs.DrainRequested(name) for name in "abcdefghijkl"]
        before = self.job.record
        try:
            self.apply(self.random.choice([*requests, inputs.StopRequested()]))
        except UsageError:
            assert self.job.record == before

    def fail_over(self):
        self.job = deepcopy(self.stored)
        for agent in self.agents:
            agent.is_attached = False
            agent.inbox.clear(), agent.outbox.clear()
        self.apply(inputs.Recovered())

    def replay(self):
        if agent := self.pick(lambda a: a.is_attached and a.said):
            news = self.random.choice(agent.said)
            is_stale = news.generation < self.job.record.generation
            if is_stale and not getattr(news, "leaving", False):
                self.pass_time(0.001)
                if news.generation < self.job.record.generation:
                    change = self.apply(inputs.Received(agent.host.id, news))
                    assert change == state.Change(), f"stale {news} led to {change}"

    def settle(self):
        """With no more faults, the job must come to an end."""
        for _ in range(100):
            if self.job.record.outcome:
                return
            for agent in list(self.agents):
                if not agent.is_attached:
                    self.reconnect(agent)
            while any(agent.inbox or agent.outbox for agent in self.agents):
                self.deliver()
            for agent in self.agents:
                if agent.has_workers and (agent.is_halting or agent.status.failure):
                    self.work(agent)
                elif agent.has_workers and agent.status.held_at is None:
                    self.finish(agent)
            self.pass_time(3)
        raise AssertionError(f"the job never ended: {reason(self.job)}")

    def knows(self, agent):
        known = self.job.hosts.get(agent.host.id)
        return known is not None and known.agent_id == agent.host.agent_id

    def pick(self, condition):
        candidates = list(filter(condition, self.agents))
        return self.random.choice(candidates) if candidates else None


def simulate(seeds):
    """How many events of each kind there were."""
    events = Counter()
    for seed in seeds:
        try:
            events += Simulation(seed).run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
    return events


if __name__ == "__main__":
    schedules = int(sys.argv[1])
    print(f"{schedules} schedules broke no rule. Events: {dict(simulate(range(schedules)))}")
