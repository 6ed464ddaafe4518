"""One generation's simulated processes on one host. It stands in for `GenerationProcesses`."""

import itertools

from meshcoord_agent.core import effects, events
from meshcoord_hooks.step_memory import HELD
from meshcoord_protocol.failure import Activity
from meshcoord_protocol.worker import WorkerRequest
from tests.simulation.training import TrainingWorker
from tests.simulation.worker import SimulatedWorker

_NO_STEPS = events.StepCounter()


class SimulatedProcesses:
    def __init__(self, cluster, host, assignment):
        self.cluster, self.host, self.assignment = cluster, host, assignment
        self.generation, self.ranks = assignment.generation, assignment.ranks
        self.workers = []
        self.step_order = 0
        self.is_closed = False
        self.is_being_killed = False
        self._numbers = itertools.count()
        self._waiting = {}
        self._after(0.01, events.KeeperReady())

    @property
    def alive(self):
        return [worker for worker in self.workers if worker.is_alive]

    def counters(self):
        missing = len(self.ranks) - len(self.workers)
        return [worker.counter for worker in self.workers] + [_NO_STEPS] * missing

    def emit(self, event):
        if self.host.processes is self:
            self.host.handle(event)

    def ask(self, worker, request, on_reply):
        if worker.is_alive:
            number = next(self._numbers)
            self._waiting[number] = worker, on_reply
            self.emit(events.WorkerAsked(number, WorkerRequest(worker.local_rank, request)))

    def on_exit(self, worker, status):
        for number in [n for n, (asker, _) in self._waiting.items() if asker is worker]:
            del self._waiting[number]
            self.emit(events.WorkerHungUp(number))
        if not self.is_being_killed:
            self.emit(events.WorkerExited(worker.local_rank, status))
            if not self.alive:
                self.emit(events.ProcessGroupsEmpty())

    def perform(self, effect):
        clock = self.cluster.clock
        match effect:
            case effects.StartWorker(local_rank):
                clock.after(0.005, self._fork, local_rank)
            case effects.SignalWorker(local_rank, _, signum):
                worker = self.workers[local_rank]
                if worker.is_alive:
                    self.cluster.rules.on_workers_ended(self)
                    worker.on_signal(signum)
            case effects.Answer(number, reply):
                worker, on_reply = self._waiting.pop(number)
                clock.after(0.001, lambda: worker.is_alive and on_reply(reply))
            case effects.HoldSteps():
                self.step_order = HELD
            case effects.ReleaseSteps(stop_at):
                self.step_order = stop_at
                for worker in self.alive:
                    clock.after(0.001, worker.on_release)
            case effects.CollectOutput(local_rank, status):
                stderr = self.workers[local_rank].stderr
                self._after(0.002, events.OutputCollected(local_rank, status, stderr=stderr))
            case effects.TakeStacks(order, pids):
                busy = events.WorkerSample((), Activity.BUSY)
                self._after(0.02, events.StacksTaken(order, dict.fromkeys(pids, busy)))
            case effects.CloseGeneration():
                assert not self.is_being_killed
                self.is_being_killed = True
                if self.alive:
                    self.cluster.rules.on_workers_ended(self)
                for worker in self.alive:
                    worker.on_killed()
                clock.after(self.host.seconds_to_kill, self.kill_all)
            case effects.DetachGeneration():
                assert not self.alive
                self.is_closed = True
                self._after(0.01, events.GenerationClosed())

    def kill_all(self):
        self.is_being_killed = True
        for worker in self.alive:
            worker.exit(-9)
        self.is_closed = True
        self.emit(events.GenerationClosed())

    def _fork(self, local_rank):
        if not self.is_being_killed:
            pid = next(self.cluster.pids)
            self.workers.append(self._new_worker(local_rank, pid))
            self.emit(events.WorkerStarted(local_rank, pid))

    def _new_worker(self, local_rank, pid):
        kind = TrainingWorker if self.cluster.script.takes_snapshots else SimulatedWorker
        return kind(self, local_rank, pid)

    def _after(self, seconds, event):
        self.cluster.clock.after(seconds, self.emit, event)
