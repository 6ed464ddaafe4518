"""What must hold in every simulation. The rules keep their own account of what is true.

Above all: no harm to a healthy job, no endless wait or loop, and no report that isn't true. That
every job ends is checked by `SimulatedCluster.finish`.
"""

from collections import defaultdict
from math import inf
from signal import Signals

from meshcoord_agent.core import events
from meshcoord_coordinator.core.wait_reasons import reason
from meshcoord_protocol.agent import Halt, Prepare, Refusal, Start, Urgency, Wait
from meshcoord_protocol.job import Outcome, Phase
from tests.simulation.host import SHUTDOWN_TIMEOUT

# A held step, a save and a kill that never ends, each at its limit, and a host's silence on top.
_LONGEST_HALT = 120


class Rules:
    def __init__(self, cluster):
        self._cluster = cluster
        # For each host, the latest generation that it has had a reason to end.
        self._may_end = defaultdict(lambda: -1)
        self._rank_holders = {}
        self._finished = defaultdict(set)
        self._at_barrier = defaultdict(set)
        self._plan_is_strict = False
        self._seed = None
        self._was_restored = False
        self._halting_since = inf
        # When each host's latest time out of contact began and will end.
        self._cut_off = {}
        self._coordinator_is_cut_off_until = -inf
        self._disturbed_at = -inf
        # For each generation, where a save has failed or been cut short by the timeout.
        self._bad_saves = defaultdict(set)
        self._ordered_to_kill = set()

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
        if is_new:
            self._disturbed_at = self._cluster.clock.now
        others = {other.traits for other in job.hosts.values() if other.id != host.id}
        if is_new and others and self._plan_is_strict and not job.record.outcome:
            assert host.traits in others, f"--strict has let in {host.id}, which differs"

    def after_change(self, before, change):
        job, record = self._job, self._job.record
        assert record.generation >= before.generation
        assert before.restarts <= record.restarts
        assert record.spec.restart_window or record.restarts <= record.spec.max_restarts
        assert not before.outcome or record == before, "a job has changed after its end"
        assert record.phase is Phase.RUNNING or reason(job), "it waits, and doesn't say why"
        if any(event.kind == "starting" for event in change.events):
            self._plan_is_strict = any(job.hosts[name].strict for name in job.plan.host_ranks)
        if job.catch_up:
            return
        if record.phase is Phase.WAITING and not job.disk.outcome:
            self._check_it_must_wait()
        self._check_losses(before, change)
        self._check_halt_ends(before)
        if record.outcome and not before.outcome:
            self._check_clean_stop()
        if record.phase is Phase.SUCCEEDED:
            finished = len(self._finished[record.generation, record.rendezvous])
            assert finished == job.plan.world_size, f"success, with {finished} ranks finished"
        for name, order in change.orders:
            if isinstance(order, Start):
                self._check_start(name, order.assignment)

    def _check_losses(self, before, change):
        """A host with healthy workers is given up only for another, or when its time is up."""
        job, now = self._job, self._cluster.clock.now
        if before.halt or before.phase is Phase.WAITING or before.generation < self._latest:
            return
        lost = [e.message for e in change.events if e.kind == "lost" and "no contact" in e.message]
        verdict = job.record.verdict
        if not (lost and verdict and verdict.cause.generation == before.generation):
            return
        hosts = [h for h in self._cluster.hosts if h.name == verdict.cause.host]
        has_other_cause = any(e.kind in ("restart", "stopping") for e in change.events)
        if len(hosts) > 1 or has_other_cause or self._is_in_trouble(before.generation):
            return
        if not hosts[0].workers or hosts[0].processes.generation != before.generation:
            return
        began, _ = self._cut_off.get(hosts[0], (-inf, 0))
        if now - self._disturbed_at > 30 and now < self._coordinator_is_cut_off_until:
            raise AssertionError("a coordinator that is cut off has ended a healthy generation")
        could_take_over = len(job.hosts) - len(job.contact.absent) >= job.record.spec.fewest_hosts
        is_out_of_time = now - began >= job.record.spec.join_timeout
        assert could_take_over or is_out_of_time, f"{hosts[0].name} is lost, for no gain"

    @property
    def _latest(self):
        started = (host.processes.generation for host in self._cluster.hosts if host.processes)
        return max(started, default=0)

    def _is_in_trouble(self, generation):
        return any(self._may_end[host] >= generation for host in self._cluster.hosts)

    def _check_halt_ends(self, before):
        record, now = self._job.record, self._cluster.clock.now
        # Without a host that it can hear, a coordinator has nobody to keep waiting.
        if len(self._job.contact.absent) == len(self._job.hosts):
            self._halting_since = inf
        assert now - self._halting_since < _LONGEST_HALT, "a halt has hung"
        is_same_halt = record.halt and record.generation == before.generation
        self._halting_since = min(self._halting_since, now) if is_same_halt else inf

    def _check_clean_stop(self):
        record = self._job.record
        is_called_clean = record.phase is Phase.STOPPED and not record.outcome.verdict
        if is_called_clean and self._job.host_progress.statuses and not self._was_restored:
            bad = self._bad_saves[record.generation] - self._ordered_to_kill
            heard = [each.host for each in bad if self._job.is_member(each.host.offer)]
            assert not heard, f"a clean stop, though a save failed on {heard[0].name}"

    def on_restored(self):
        self._was_restored, self._plan_is_strict = True, False

    def on_cut_off(self, host, seconds):
        now = self._cluster.clock.now
        began, ends = self._cut_off.get(host, (now, now))
        is_still_away = host.name in self._job.contact.absent or not host.stream
        self._cut_off[host] = (began if is_still_away else now), max(ends, now + seconds)
        self._disturbed_at = max(self._disturbed_at, now if is_still_away else -inf)

    def on_coordinator_cut_off(self, seconds):
        self._coordinator_is_cut_off_until = self._cluster.clock.now + seconds

    def on_host_died(self, host):
        self._allow_end(host, inf if host.workers else -1)
        self._cut_off[host], self._disturbed_at = (-inf, inf), self._cluster.clock.now

    def _check_it_must_wait(self):
        """Every simulated mesh fits any number of hosts."""
        job, spec = self._job, self._job.record.spec
        if spec.is_elastic and not (job.gathering.last_call_ends or job.gathering.backoff_ends):
            assert job.hosts_at_hand < spec.fewest_hosts, (
                f"an elastic job won't shrink: {reason(job)}"
            )

    def _check_start(self, name, assignment):
        job, spec = self._job, self._job.record.spec
        assert spec.fewest_hosts <= assignment.hosts <= spec.nnodes
        agent = job.hosts[name].agent_id
        for rank in assignment.ranks:
            holder = self._rank_holders.setdefault((assignment.generation, rank), agent)
            # A restored store can't know of a generation whose agents it hasn't heard from.
            is_known = not self._was_restored or holder in self._heard_from()
            assert holder == agent or not is_known, f"rank {rank} is held twice"
            self._rank_holders[assignment.generation, rank] = agent
        lost = {
            e.message.partition(":")[0]
            for e in self._cluster.coordinator.events
            if e.kind == "lost"
        }
        for host in self._cluster.living_hosts:
            is_old = host.workers and host.processes.generation < assignment.generation
            if is_old and not host.core.is_leaving and not self._was_restored:
                assert host.name in lost, f"{host.name} was never lost, and runs an old generation"

    def _heard_from(self):
        hosts = (host for host in self._cluster.living_hosts if host.stream)
        return {host.offer.agent_id: host for host in hosts if not host.stream.in_flight}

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
            case events.OrderReceived(Start(assignment)) if assignment.generation == current:
                pass
            case events.OrderReceived(Halt(generation)) if generation != current:
                self._ordered_to_kill.add(host.processes)
            case events.OrderReceived(Halt(_, Urgency.NOW) | Wait() | Prepare() | Start()):
                self._ordered_to_kill.add(host.processes)
            case events.GenerationBroke() | events.EndingSignal(Signals.SIGINT):
                self._ordered_to_kill.add(host.processes)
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

    def on_seed(self, seed):
        # A backup may be older than the value, and every agent that knew it may have gone.
        heard = self._heard_from().values()
        is_remembered = any(host.core.memory.values.get("seed") == self._seed for host in heard)
        if self._seed and (is_remembered or not self._was_restored):
            assert seed == self._seed, "a decided value has changed"
        self._seed = seed

    def on_save_failed(self, processes):
        self.on_trouble(processes)
        self._bad_saves[processes.generation].add(processes)

    def on_save_cut(self, processes, in_handler_for):
        if processes not in self._ordered_to_kill:
            self._bad_saves[processes.generation].add(processes)
            assert in_handler_for > SHUTDOWN_TIMEOUT - 0.1, "a SIGTERM handler is cut short"

    def on_finished(self, assignment, rank):
        # A restored store may give a lost generation's number to another.
        self._finished[assignment.generation, assignment.rendezvous].add(rank)

    def on_barrier_entered(self, assignment, rank):
        # Not by generation: a restored store reuses a number if no agent is left to tell of it.
        self._at_barrier[assignment.rendezvous].add(rank)

    def on_barrier_passed(self, assignment):
        arrived = len(self._at_barrier[assignment.rendezvous])
        assert arrived == assignment.world_size, f"a barrier is passed with {arrived} ranks there"
