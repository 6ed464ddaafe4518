"""What must hold in every simulation. The rules keep their own account of what is true."""

from collections import defaultdict
from math import inf

from meshcoord_agent.core import events
from meshcoord_coordinator.core.wait_reasons import reason
from meshcoord_protocol.agent import Halt, Prepare, Refusal, Start, Wait
from meshcoord_protocol.job import Outcome, Phase


class Rules:
    def __init__(self, cluster):
        self._cluster = cluster
        # For each host, the latest generation that it has had a reason to end.
        self._may_end = defaultdict(lambda: -1)
        self._rank_holders = {}
        self._finished = defaultdict(set)
        self._at_barrier = defaultdict(set)
        self._plan_is_strict = False

    @property
    def _job(self):
        return self._cluster.coordinator.job

    # The coordinator.

    def on_refused(self, host, refusal):
        known = self._job.hosts.get(host.id)
        assert not known or known.agent_id != host.agent_id, f"a member is refused: {refusal}"

    def on_admitted(self, host):
        job = self._job
        is_new = all(other.agent_id != host.agent_id for other in job.hosts.values())
        others = {other.traits for other in job.hosts.values() if other.id != host.id}
        if is_new and others and self._plan_is_strict and not job.record.outcome:
            assert host.traits in others, f"--strict has let in {host.id}, which differs"

    def after_change(self, before, change):
        job, record = self._job, self._job.record
        assert record.generation >= before.generation
        assert before.restarts <= record.restarts <= record.spec.max_restarts
        assert not before.outcome or record == before, "a job has changed after its end"
        assert record.phase is Phase.RUNNING or reason(job), "it waits, and doesn't say why"
        if any(event.kind == "starting" for event in change.events):
            self._plan_is_strict = any(job.hosts[name].strict for name in job.plan.host_ranks)
        if record.phase is Phase.WAITING:
            self._check_it_must_wait()
        if record.phase is Phase.SUCCEEDED:
            finished = len(self._finished[record.generation])
            assert finished == job.plan.world_size, f"success, with {finished} ranks finished"
        for name, order in change.orders:
            if isinstance(order, Start):
                self._check_start(name, order.assignment)

    def _check_it_must_wait(self):
        """Every simulated mesh fits any number of hosts."""
        job, spec = self._job, self._job.record.spec
        if spec.is_elastic and job.gathering.last_call_ends is None:
            in_contact = len(job.hosts) - len(job.contact.absent)
            assert in_contact < spec.fewest_hosts, f"an elastic job won't shrink: {reason(job)}"

    def _check_start(self, name, assignment):
        job, spec = self._job, self._job.record.spec
        assert spec.fewest_hosts <= assignment.hosts <= spec.nnodes
        agent = job.hosts[name].agent_id
        for rank in assignment.ranks:
            holder = self._rank_holders.setdefault((assignment.generation, rank), agent)
            assert holder == agent, f"rank {rank} is held twice"
        lost = {
            e.message.partition(":")[0]
            for e in self._cluster.coordinator.events
            if e.kind == "lost"
        }
        for host in self._cluster.living_hosts:
            is_old = host.workers and host.processes.generation < assignment.generation
            if is_old and not host.core.is_leaving:
                assert host.name in lost, f"{host.name} was never lost, and runs an old generation"

    def check_fault_is_forgotten(self, host):
        """For a host whose GPU has been healthy for longer than it takes to notice."""
        job, known = self._job, self._job.hosts.get(host.name)
        is_heard = host.is_alive and host.stream and not host.stream.in_flight
        if is_heard and known and known.agent_id == host.offer.agent_id and not job.record.outcome:
            faults = [each.fault for each in known.accelerators if each.fault]
            assert not faults, f"{host.name} is set aside for a fault that has cleared"

    # The agents.

    def before_event(self, host, event):
        current = host.processes.generation if host.processes else -1
        match event:
            case events.OrderReceived(Halt(generation)):
                self._allow_end(host, max(generation, current))
            case events.OrderReceived(Prepare(generation)):
                self._allow_end(host, generation - 1)
            case events.OrderReceived(Start(assignment)):
                self._allow_end(host, assignment.generation - 1)
            case events.OrderReceived(Outcome() | Refusal()) | events.EndingSignal():
                self._allow_end(host, inf)
            case events.OrderReceived(Wait()) | events.GenerationBroke():
                self._allow_end(host, current)
            case events.WorkerExited(_, status) if status:
                self._allow_end(host, current)

    def on_trouble(self, processes):
        self._allow_end(processes.host, processes.generation)

    def on_workers_ended(self, processes):
        has_reason = processes.generation <= self._may_end[processes.host]
        assert has_reason, f"{processes.host.name} ends healthy workers, and nobody told it to"

    def on_generation_opened(self, host, assignment):
        if earlier := host.processes:
            assert earlier.is_closed, f"two generations overlap on {host.name}"
            assert earlier.generation < assignment.generation
        ours = (assignment.generation, assignment.rendezvous.port)
        wanted = ours if assignment.host_rank == 0 else None
        assert host.rendezvous == wanted, f"{host.name} gives socket {host.rendezvous} for {wanted}"

    def _allow_end(self, host, generation):
        self._may_end[host] = max(self._may_end[host], generation)

    # The workers.

    def on_finished(self, generation, rank):
        self._finished[generation].add(rank)

    def on_barrier_entered(self, generation, rank):
        self._at_barrier[generation].add(rank)

    def on_barrier_passed(self, assignment):
        arrived = len(self._at_barrier[assignment.generation])
        assert arrived == assignment.world_size, f"a barrier is passed with {arrived} ranks there"
