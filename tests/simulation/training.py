"""Simulated workers that train in step with each other, take snapshots and restore them.

Two rules are checked at each restore. A restored snapshot was written in one attempt, and has no
NaN. And the last good one is never given up.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from meshcoord_coordinator.core.snapshots.passing_over import why_unusable
from meshcoord_protocol.job import Phase
from meshcoord_protocol.snapshots import Skip, Turn
from meshcoord_protocol.worker import EnterBarrier, Passed
from tests.simulation.worker import SimulatedWorker


class Content(NamedTuple):
    """What a rank writes."""

    # Tells each start of the workers, and each of their calls of restore(), from all others.
    attempt: object
    step: int


class Training:
    """The truth about a job's state, which no part of the product can see."""

    def __init__(self, cluster):
        self.restored = Counter()
        # These hold for the attempt that is running: the rank whose weights have NaN, and the one
        # that will raise ahead of its next snapshot, after which all restore in their own process.
        self.nan_rank = self.raising_rank = None
        # Since the last good snapshot, a host has gone or been out of contact.
        self.may_have_lost_some = False
        self._cluster = cluster
        self._arrived = defaultdict(list)
        self._retries = {}
        self._choices = {}
        self._written = Counter()
        # The newest snapshot that every rank has written, or that they restored.
        self._last_good = None

    def all_reduce(self, worker, done):
        key = worker.attempt, worker.step
        self._arrived[key].append(done)
        if len(self._arrived[key]) == worker.world_size:
            if self.raising_rank is not None:
                self._retries[key], self.raising_rank = self.raising_rank, None
            for each in self._arrived.pop(key):
                each()

    def raiser(self, worker):
        return self._retries.get((worker.attempt, worker.step))

    def on_written(self, worker, snapshot):
        self._written[key := (worker.attempt, worker.step)] += 1
        if self._written[key] == worker.world_size:
            self._last_good = snapshot
            self.may_have_lost_some = not self._all_are_in_contact()

    def choose(self, attempt, offer):
        """The newest offered snapshot that can be read, and its parts. All ranks get the same."""
        if attempt not in self._choices:
            self.nan_rank = None
            self._choices[attempt] = self._checked(*self._newest_readable(offer))
        return self._choices[attempt]

    def check_disk(self):
        """A job that has ended early, with no host in trouble, has left its last good snapshot."""
        cluster, good = self._cluster, self._last_good
        can_write = cluster.spec.has_snapshot_dir and not cluster.script.disk_is_full
        is_unfinished = cluster.record.phase in (Phase.FAILED, Phase.STOPPED)
        if can_write and is_unfinished and good and not self.may_have_lost_some:
            assert cluster.folder.newest, f"step {good.step} wasn't written"
            assert cluster.folder.newest >= good, f"step {good.step} was given up on disk"
            self.restored["left on disk"] += 1

    def _newest_readable(self, offer):
        held = [p for host in self._cluster.living_hosts for p in host.snapshots.ledger.whole()]
        for first in offer.snapshots:
            parts = [part for part in held if part.id.snapshot == first.snapshot]
            if len({part.id for part in parts}) == first.hosts:
                return first.snapshot, parts
        return None, []

    def _checked(self, snapshot, parts):
        contents = {content for part in parts for content in part.contents.values()}
        assert len(contents) <= 1, f"a snapshot is torn: {contents}"
        assert all(len(part.contents) == part.ranks for part in parts), "a buffer is unwritten"
        assert all(self._written[each] for each in contents)

        good, job = self._last_good, self._cluster.coordinator.job
        # Where copies are large and slow, the newest snapshot takes the place of the one before.
        costs = self._cluster.script.costs
        may_be_lost = self.may_have_lost_some or max(costs.transfer, costs.allocation) > costs.step
        if good and not may_be_lost and not why_unusable(job, good):
            assert snapshot, f"nothing is restored, though step {good.step} was good"
            assert snapshot >= good, f"step {good.step} was given up for {snapshot.step}"
            self.restored["the last good one"] += 1
        self._last_good = snapshot
        self.restored["something" if snapshot else "nothing"] += 1
        return snapshot, parts

    def _all_are_in_contact(self):
        """A host that is cut off may write snapshots even after it has been lost."""
        coordinator = self._cluster.coordinator
        job, training = coordinator.job, [host for host in self._cluster.hosts if host.workers]
        are_members = all(host.stream and job.is_member(host.offer) for host in training)
        return coordinator.is_up and not job.contact.absent and are_members


class TrainingWorker(SimulatedWorker):
    def __init__(self, processes, local_rank, pid):
        super().__init__(processes, local_rank, pid)
        self.world_size, self.step = processes.assignment.world_size, 0
        self._training, self._snapshots = self._cluster.training, processes.host.snapshots
        self._restores = 0

    @property
    def attempt(self):
        return self._processes.assignment.rendezvous, self._restores

    @property
    def _goes_on(self):
        return self.is_alive and not self.is_stuck

    def _recall(self):
        self._processes.ask(self, EnterBarrier("restore()", timeout=600), self._find)

    def _find(self, reply):
        if not isinstance(reply, Passed):
            self.fail(f"BarrierTimeout: {reply.message}")
        elif self._goes_on:
            self._restores += 1
            self._snapshots.find(self.local_rank, self._restore)

    def _restore(self, offer):
        if self._goes_on:
            snapshot, parts = self._training.choose(self.attempt, offer)
            self._snapshots.on_result(snapshot, parts)
            self.step = snapshot.step if snapshot else 0
            self._turn = Turn(self._restores, 0)
            self._train()

    def _step(self):
        if self._cluster.training_is_over:
            super()._step()
        elif self._goes_on:
            self.step += 1
            self._training.all_reduce(self, self._snapshot)
            self._cluster.clock.after(1, self._finish_if_over, self.attempt, self.step)

    def _finish_if_over(self, attempt, step):
        """The others may have finished, and will never come."""
        if self._goes_on and (attempt, step) == (self.attempt, self.step):
            if self._cluster.training_is_over:
                super()._step()
            else:
                self._cluster.clock.after(1, self._finish_if_over, attempt, step)

    def _snapshot(self):
        if not self._goes_on:
            return
        if self._training.raiser(self) == self.rank:
            self._recall()
            return
        self._turn = Turn(self._turn.writer, self._turn.count + 1)
        if self._training.nan_rank == self.rank:
            self._snapshots.skip(self.local_rank, Skip(self.step, self._turn, "NaN"), self._go_on)
        else:
            content = Content(self.attempt, self.step)
            self._snapshots.take(self.local_rank, self.step, self._turn, content, self._commit)

    def _commit(self, commit):
        if self._goes_on:
            commit()
            key, _ = self._snapshots.core.taking.enter(self.local_rank, self.step, self._turn)
            if key in self._snapshots.ledger.parts:
                self._training.on_written(self, key.snapshot)
            self._go_on()

    def _go_on(self):
        if self._training.raiser(self) is None:
            self._first_step = self.step - self.counter.calls - 1
            super()._step()
        elif self._goes_on:
            self._recall()
