"""What a lost host costs at the sizes of real models, whenever it is lost.

docs/performance.md has the rates. `python -m tests.simulation.test_large_states` prints its table.
"""

from math import ceil
from random import Random
from typing import NamedTuple

import pytest

from meshcoord_agent.core.snapshots.parts import Origin
from meshcoord_coordinator.views.snapshots import snapshot_status
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.worker import Costs, Script

STEP_SECONDS, GPUS = 2.0, 8
# In GB a second, for a host.
WRITE, CHECKSUM, ALLOCATION, LINK = GPUS * 35, GPUS * 4.5, GPUS * 2.4, 25


class Job(NamedTuple):
    hosts: int
    gigabytes: int
    link: float = LINK

    @property
    def costs(self):
        rates = (WRITE, CHECKSUM, self.link, ALLOCATION)
        return Costs(self.gigabytes * 10**9, STEP_SECONDS, *(self.gigabytes / r for r in rates))

    @property
    def copy_seconds(self):
        return max(self.costs.transfer, self.costs.checksum, self.costs.allocation)


class Run:
    def __init__(self, job, waits=True, room=100):
        script = Script(takes_snapshots=True, waits_for_snapshots=waits, costs=job.costs)
        settings = {"nnodes": job.hosts, "spares": 2, "max_restarts": 9, "hang_timeout": None}
        self.cluster = cluster = SimulatedCluster(script, records=False, **settings)
        for number in range(job.hosts + 2):
            cluster.add_host(f"host{number:03}", devices=1).snapshots.room = room
        cluster.run_until_training()

    @property
    def training(self):
        return [host for host in self.cluster.living_hosts if host.workers]

    @property
    def step(self):
        return max(worker.step for host in self.training for worker in host.workers)

    @property
    def what_would_outlive_each_host(self):
        """By the parts that the others really hold. The oldest of those steps, or 0."""
        hosts, steps = self.cluster.living_hosts, []
        for lost in self.training:
            held = {
                p.id for host in hosts if host is not lost for p in host.snapshots.ledger.whole()
            }
            snapshots = [key.snapshot for key in held]
            whole = (
                key.snapshot.step for key in held if snapshots.count(key.snapshot) == key.hosts
            )
            steps.append(max(whole, default=0))
        return min(steps)

    def costs_over(self, seconds):
        """What a lost host would cost at each moment. `status` must never promise more."""
        for _ in range(int(seconds * 10)):
            self.cluster.clock.run(0.1)
            safe, status = (
                self.what_would_outlive_each_host,
                snapshot_status(self.cluster.coordinator.job),
            )
            assert (status.copied_step or 0) <= safe if status else True
            yield self.step - safe

    def lose(self, host):
        """Returns the steps that it costs."""
        self.cluster.training.may_have_lost_some = True
        return self._strike(host.kill)

    def crash(self):
        return self._strike(lambda: self.training[0].workers[0].fail("ValueError: bad"))

    def _strike(self, harm):
        reached, generation = self.step, self.cluster.record.generation + 1
        harm()
        self.cluster.run_until(lambda: self.restored and self.restored.generation == generation)
        return reached - (self.restored.step or 0)

    @property
    def restored(self):
        return self.cluster.record.restored

    @property
    def most_parts_held(self):
        return max(host.snapshots.most_held for host in self.cluster.hosts)


TARGETS = {Job(8, 12): 2, Job(8, 106): 8, Job(4, 212): 14}


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize(("job", "steps"), TARGETS.items(), ids=str)
def test_from_the_first_step_on_a_lost_host_costs_at_most(job, steps, waits):
    run = Run(job, waits)
    assert max(run.costs_over(90)) <= steps
    assert snapshot_status(run.cluster.coordinator.job).copied_step >= run.step - steps
    assert run.most_parts_held == (5 if waits and job.copy_seconds > STEP_SECONDS else 4)
    assert run.lose(run.training[-1]) <= steps


@pytest.mark.parametrize("seed", range(12))
def test_at_any_size_it_costs_two_copies_and_two_steps_also_after_a_restore(seed):
    draw = Random(seed)
    job = Job(draw.choice([2, 3, 5, 12]), draw.choice([1, 30, 300]), draw.choice([10, 25, 100]))
    run = Run(job, waits=seed % 2, room=draw.choice([4, 100]))
    most = ceil(2 * job.copy_seconds / STEP_SECONDS) + 2
    assert max(run.costs_over(draw.uniform(1, 3) * (job.copy_seconds + 5))) <= most
    for harm in (lambda: run.lose(draw.choice(run.training)), run.crash):
        assert harm() <= most
        run.cluster.clock.run(job.copy_seconds + 0.1)
        assert run.what_would_outlive_each_host >= (run.restored.step or 0)
        assert max(run.costs_over(2 * job.copy_seconds + 5)) <= most


def test_with_memory_for_four_parts_a_job_stays_protected_though_its_script_waits():
    run = Run(Job(4, 212), room=4)
    assert max(run.costs_over(90)) <= 14
    assert run.most_parts_held == 4


@pytest.mark.parametrize("lost", range(5))
def test_a_spare_takes_a_lost_hosts_place_and_the_others_keep_their_peers(lost):
    def targets():
        ranks = run.cluster.coordinator.job.plan.host_ranks
        cores = (host.snapshots.core for host in run.training)
        return {c.assignment.host_rank: [ranks[p.host] for p in c.order.peers] for c in cores}

    run = Run(Job(5, 1))
    run.cluster.clock.run(5)
    before = targets()
    run.lose(run.training[lost])
    run.cluster.clock.run(1)
    assert targets() == before


def test_a_copy_that_its_holder_has_given_up_counts_no_more():
    run = Run(Job(2, 12))
    holder = run.training[0].snapshots
    status, ledger = holder.core.protection.status, holder.ledger
    run.cluster.run_until(lambda: status() and status().copied_step == status().step == 3)
    assert status().copies == 1
    [copy] = (p for p in ledger.whole() if p.origin is Origin.COPY and ledger.is_needed(p))
    ledger.remove(copy)
    assert (status().copies, status().copied_step) == (0, None)


def test_a_crash_costs_one_step_however_slow_the_copies():
    run = Run(Job(2, 212, link=1))
    run.cluster.clock.run(300)
    run.cluster.run_until(lambda: run.training[0].snapshots.ledger.begun()[-1].is_written)
    assert run.crash() <= 1


def test_snapshots_that_can_wait_are_left_out_for_at_most_half_a_minute():
    run = Run(Job(2, 212, link=1), waits=False)
    for _ in range(100):
        run.cluster.clock.run(5)
        newest = max(p.id.snapshot.step for p in run.training[0].snapshots.ledger.begun())
        assert run.step - newest <= 30 / STEP_SECONDS + 2


def test_copies_go_on_without_the_coordinator_and_across_a_deep_tree():
    run = Run(Job(20, 12))
    run.cluster.clock.run(3)
    run.cluster.coordinator.crash()
    run.cluster.clock.run(20)
    assert run.step - run.what_would_outlive_each_host <= 2 < run.step


if __name__ == "__main__":
    for job in TARGETS:
        for waits in (True, False):
            run = Run(job, waits)
            costs = list(run.costs_over(600))
            figures = f"{min(costs[300:])} to {max(costs)} steps, {run.most_parts_held} parts"
            print(f"{job}, wait={waits}: {figures}")
