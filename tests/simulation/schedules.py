"""Seeded schedules of faults. The rules that they must not break are in `rules.py`.

python -m tests.simulation.schedules 100000     runs that many
python -m tests.simulation.schedules --show 7   prints the transcript of one
"""

import argparse
import contextlib
import itertools
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from random import Random
from signal import SIGINT, SIGKILL, SIGTERM

from meshcoord_agent.core import events
from meshcoord_coordinator.core import inputs
from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.job import Layout
from meshcoord_protocol.mesh import Mesh
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.worker import Script

# An agent asks for its GPUs' health once a minute.
_HEALTH_IS_KNOWN_AFTER = 65
_BATCH = 250
_ONE_WITH_SNAPSHOTS_IN = 4


class Schedule:
    def __init__(self, seed, records=False):
        self.random = random = Random(seed)
        most = random.choice([1, 2, 2, 2, 3, 3, 4])
        always = random.choice(["raise", "sigterm"]) if self.chance(0.05) else ""
        script = Script(
            notices_dead_peers=self.chance(0.5),
            always_exits_with_0=self.chance(0.2),
            ignores_sigterm=self.chance(0.2),
            has_barrier=self.chance(0.2),
            handler_seconds=random.choice([0, 0, 0, 2, 6]),
            disk_is_full=self.chance(0.1),
            decides=self.chance(0.3),
            resumes=not always and self.chance(0.8),
            always=always,
            teardown_blocks=self.chance(0.3),
        )
        if seed % _ONE_WITH_SNAPSHOTS_IN == 1:
            script = replace(
                script, has_barrier=False, decides=False, always="", takes_snapshots=True
            )
        self.cluster = SimulatedCluster(
            script,
            random,
            records,
            mesh=random.choice(["dp=-1", "dp=-1,tp=2"]),
            nnodes=most,
            min_nodes=random.randint(1, most) if self.chance(0.5) else None,
            spares=random.choice([0, 0, 1]),
            max_restarts=random.choice([0, 2] if always else [0, 2, 100, 100]),
            restart_backoff=random.choice([0.5, 0.5, None]),
            snapshot_dir_every=300 if seed % (2 * _ONE_WITH_SNAPSHOTS_IN) == 1 else None,
        )
        self.devices_are_detected = self.chance(0.5)
        self.is_strict = self.chance(0.3)

    def run(self):
        """How many events of each kind the job logged, and how often it restored what."""
        cluster, random = self.cluster, self.random
        for name in random.sample("abcdefgh", cluster.spec.nnodes + cluster.spec.spares):
            self.add_host(name, oddness=0.03, strict=self.is_strict)
        takes_snapshots = cluster.script.takes_snapshots
        faults, weights = zip(
            *(_FAULTS | _STATES_FAULTS if takes_snapshots else _FAULTS).items(), strict=True
        )
        for fault in random.choices(faults, weights, k=random.randint(1, 12)):
            # Counting actions puts many faults into the middle of a start or a halt.
            if takes_snapshots and self.chance(0.5):
                cluster.clock.run(random.uniform(1, 5))
            elif self.chance(0.6):
                cluster.clock.run(4, most_actions=random.randint(0, 40))
            else:
                cluster.clock.run(random.choice([0.3, 1, 4]))
            if cluster.record.outcome:
                break
            cluster.transcript.note(fault.__name__.replace("_", " "))
            cluster.training.may_have_lost_some |= fault not in _HARMLESS_TO_SNAPSHOTS
            fault(self)
        cluster.clock.run(random.choice([0, 1, 4]), until=lambda: cluster.record.outcome)
        cluster.finish()
        cluster.training.check_disk()
        kinds = Counter(str(event.kind) for event in cluster.coordinator.events)
        return kinds + cluster.training.restored

    def chance(self, probability):
        return self.random.random() < probability

    def add_host(self, name, oddness, strict):
        return self.cluster.add_host(
            name,
            devices=4 if self.chance(oddness) else 2,
            torch="2.9" if self.chance(oddness) else "2.13",
            gpu_fault="ECC errors" if self.chance(0.05) else "",
            topology=self.random.choice(["z/1", "z/2", "y/1"]),
            devices_are_detected=self.devices_are_detected,
            strict=strict,
        )

    def some(self, candidates):
        """One of them in a list, or an empty list."""
        return self.random.sample(candidates, min(1, len(candidates)))

    def some_host(self):
        return self.some(self.cluster.living_hosts)

    def some_worker(self):
        return self.some([worker for host in self.cluster.living_hosts for worker in host.workers])

    # Faults of workers.

    def a_worker_raises(self):
        for worker in self.some_worker():
            worker.fail(self.random.choice(["ValueError: bad", "DistNetworkError: lost a peer"]))

    def a_worker_is_killed(self):
        for worker in self.some_worker():
            worker.exit(-self.random.choice([SIGKILL, SIGTERM]))

    def a_worker_hangs(self):
        for worker in self.some_worker():
            # The hang timeout counts from a worker's first step.
            worker.is_stuck = worker.is_stuck or worker.counter.is_stepping

    def a_keeper_dies(self):
        for host in self.some_host():
            if host.workers:
                host.handle(events.GenerationBroke("the keeper process died"))

    def workers_become_slow_to_kill(self):
        for host in self.some_host():
            host.seconds_to_kill = self.random.choice([2, 12, 40, 10_000])

    def a_ranks_weights_turn_nan(self):
        for worker in self.some_worker():
            self.cluster.training.nan_rank = worker.rank

    def a_rank_raises_and_all_restore_in_their_own_process(self):
        for worker in self.some_worker():
            self.cluster.training.raising_rank = worker.rank

    # Faults of hosts.

    def a_host_joins(self):
        strict = self.is_strict and self.chance(0.3)
        self.add_host(self.random.choice("abcdefgh"), oddness=0.35, strict=strict)

    def a_host_dies(self):
        for host in self.some_host():
            host.kill(closes_stream=self.chance(0.5))

    def an_agent_is_signalled(self):
        for host in self.some_host():
            host.handle(events.EndingSignal(self.random.choice([SIGTERM, SIGTERM, SIGINT])))

    def a_host_is_cut_off(self):
        for host in self.some_host():
            host.cut_off(self.random.choice([0, 1, 5, 5, 12]))

    def the_first_host_is_lost_before_its_start(self):
        cluster = self.cluster
        self.a_worker_raises()
        cluster.clock.run(4, until=lambda: any(host.rendezvous for host in cluster.living_hosts))
        for host in cluster.living_hosts:
            if host.rendezvous:
                host.cut_off(5)

    def a_proxy_recycles_streams(self):
        for host in self.cluster.living_hosts:
            if host.stream:
                host.recycle_stream()

    def a_stream_is_refused(self):
        for host in self.some_host():
            host.cut_off(self.random.choice([0, 1, 5]), UsageError("Phase 9 is unknown."))

    def a_gpu_fails_and_recovers(self):
        cluster = self.cluster
        for host in self.some_host():
            if not host.gpu_fault:
                host.gpu_fault = "ECC errors"
                self.a_worker_raises()  # Its agent then looks at once.
                cluster.clock.run(2)
            host.gpu_fault = ""
            cluster.clock.run(_HEALTH_IS_KNOWN_AFTER, until=lambda: cluster.record.outcome)
            cluster.rules.check_fault_is_forgotten(host)

    # The coordinator and its operators.

    def the_coordinator_is_replaced(self):
        if self.cluster.coordinator.is_up:
            self.cluster.replace_coordinator(after=self.random.choice([0.1, 0.1, 2]))

    def the_coordinator_is_cut_off(self):
        by_proxy = Unavailable("the proxy has no upstream.") if self.chance(0.3) else None
        seconds = self.random.choice([2, 5, 25])
        self.cluster.cut_off_coordinator(seconds, by_proxy)
        if self.chance(0.7):
            self.cluster.clock.run(seconds + 2)

    def a_backup_is_taken_or_restored(self):
        coordinator = self.cluster.coordinator
        if coordinator.is_up and coordinator.backup:
            self.cluster.replace_coordinator(from_backup=True)
        else:
            coordinator.take_backup()

    def an_operator_acts(self):
        coordinator, plan = self.cluster.coordinator, self.cluster.coordinator.job.plan
        fixed = Mesh.parse(f"dp={plan.mesh.size // 2 if plan else 1},tp=2")
        requests = [
            *(inputs.RestartRequested(Layout()), inputs.RestartRequested(Layout(mesh=fixed))) * 3,
            *(inputs.DrainRequested(host.name) for host in self.some_host() * 3),
            inputs.StacksRequested(),
            inputs.StopRequested(now=self.chance(0.5)),
        ]
        if coordinator.is_up:
            with contextlib.suppress(UsageError, Unavailable):
                coordinator.apply(self.random.choice(requests))


# How often each is drawn.
_FAULTS = {
    Schedule.a_worker_raises: 8,
    Schedule.a_worker_is_killed: 4,
    Schedule.a_worker_hangs: 2,
    Schedule.a_keeper_dies: 1,
    Schedule.workers_become_slow_to_kill: 2,
    Schedule.a_host_joins: 16,
    Schedule.a_host_dies: 5,
    Schedule.an_agent_is_signalled: 4,
    Schedule.a_host_is_cut_off: 10,
    Schedule.the_first_host_is_lost_before_its_start: 2,
    Schedule.a_proxy_recycles_streams: 3,
    Schedule.a_stream_is_refused: 3,
    Schedule.a_gpu_fails_and_recovers: 0.4,
    Schedule.the_coordinator_is_replaced: 10,
    Schedule.the_coordinator_is_cut_off: 4,
    Schedule.a_backup_is_taken_or_restored: 8,
    Schedule.an_operator_acts: 8,
}
_STATES_FAULTS = {
    Schedule.a_worker_raises: 30,
    Schedule.a_ranks_weights_turn_nan: 20,
    Schedule.a_rank_raises_and_all_restore_in_their_own_process: 20,
}
_HARMLESS_TO_SNAPSHOTS = {
    *_STATES_FAULTS,
    Schedule.a_worker_is_killed,
    Schedule.a_worker_hangs,
    Schedule.a_keeper_dies,
}


def simulate(seeds):
    """Run these schedules, and count the events of each kind."""
    kinds = Counter()
    for seed in seeds:
        try:
            kinds += Schedule(seed).run()
        except Exception as error:
            raise AssertionError(f"schedule {seed}: {error!r}") from error
    return kinds


def broken_rules(seeds):
    """What each of these schedules has broken, so that one doesn't hide the rest."""
    broken = []
    for seed in seeds:
        try:
            simulate([seed])
        except AssertionError as error:
            broken.append(str(error))
    return broken


def show(seed):
    schedule = Schedule(seed, records=True)
    try:
        schedule.run()
    finally:
        print(schedule.cluster.transcript)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("number", type=int)
    parser.add_argument("--show", action="store_true")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    given = parser.parse_args()
    if given.show:
        show(given.number)
        return
    seeds = range(given.first, given.number)
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    with ProcessPoolExecutor() as pool:
        broken = 0
        for line in itertools.chain.from_iterable(pool.map(broken_rules, batches)):
            broken += 1
            print(line, flush=True)
    print(f"{broken} of {len(seeds)} schedules broke a rule")
    sys.exit(broken > 0)


if __name__ == "__main__":
    main()
