"""A simulated worker process, whose script calls init(), step() and perhaps barrier()."""

from dataclasses import dataclass
from math import inf
from signal import SIGKILL, SIGTERM

from meshcoord_agent.core import events
from meshcoord_agent.core.events import Raised
from meshcoord_hooks.step_memory import HELD
from meshcoord_protocol.job import Report, Runtime
from meshcoord_protocol.worker import EnterBarrier, Hello, Passed, RecallValue, Signalled

STEP_SECONDS = 0.5
BARRIER_STEP = 2


@dataclass(frozen=True)
class Costs:
    """The bytes of a host's part of a snapshot, and the seconds that each thing takes."""

    size: int = 2**10
    step: float = STEP_SECONDS
    write: float = 0.02
    checksum: float = 0.005
    transfer: float = 0.01
    allocation: float = 0.0


@dataclass(frozen=True)
class Script:
    """What all of a job's workers do."""

    # Gloo raises when a peer dies. NCCL waits for ever.
    notices_dead_peers: bool = False
    # After an exception, NCCL's destructor waits for the other ranks.
    teardown_blocks: bool = False
    # An exit handler calls os._exit(0), whatever went wrong.
    always_exits_with_0: bool = False
    # It has a SIGTERM handler that never returns.
    ignores_sigterm: bool = False
    has_barrier: bool = False
    # It has a SIGTERM handler that saves for this long, and then exits.
    handler_seconds: float = 0
    # Its save raises, be it in the handler or after should_stop.
    disk_is_full: bool = False
    # It calls decide("seed") before it trains.
    decides: bool = False
    # It goes on from the last step of the generation before.
    resumes: bool = True
    # "raise" or "sigterm": what rank 0 does at its second step, in every generation.
    always: str = ""
    # Its workers are those of `training.py`.
    takes_snapshots: bool = False
    waits_for_snapshots: bool = True
    costs: Costs = Costs()

    @property
    def handles_sigterm(self):
        return self.ignores_sigterm or bool(self.handler_seconds)


def traceback(exception):
    return f'Traceback (most recent call last):\n  File "train.py", line 1\n{exception}\n'.encode()


class SimulatedWorker:
    def __init__(self, processes, local_rank, pid):
        self.local_rank, self.rank, self.pid = local_rank, processes.ranks[local_rank], pid
        self.is_alive = True
        # It is in a collective that will never end, or on its way out.
        self.is_stuck = False
        self.stderr = b""
        self.counter = events.StepCounter()
        self._processes = processes
        self._cluster = cluster = processes.cluster
        self._script = cluster.script
        self.is_saving = False
        self._in_handler_since = -inf
        self._is_held = False
        self._first_step = cluster.saved_step if self._script.resumes else 0
        cluster.clock.after(0.05, self._init)

    # What can happen to it.

    def fail(self, exception):
        if not self.is_alive or self.stderr or self.is_saving:
            return
        self.is_stuck, self.stderr = True, traceback(exception)
        raised = Raised(exception, traceback=self.stderr.decode(), is_uncaught=True)
        self._set_handler(events.Handler.CLEANING_UP)
        self._processes.emit(events.ScriptFailed(self.local_rank, raised))
        self._cluster.rules.on_trouble(self._processes)
        has_lost_peer = "peer" in exception or "Barrier" in exception
        status = 0 if has_lost_peer and self._script.always_exits_with_0 else 1
        self._cluster.clock.after(0.05, self._set_handler, events.Handler.IDLE)
        if not self._script.teardown_blocks:
            self._cluster.clock.after(0.1, self.exit, status)

    def _set_handler(self, handler):
        self._processes.emit(events.HandlerChanged(self.local_rank, handler))

    def lose_peer(self):
        self.is_stuck = True
        if self._script.notices_dead_peers:
            self._cluster.clock.after(0.05, self.fail, "RuntimeError: Connection closed by peer [")

    def on_signal(self, signum):
        if signum is SIGKILL or not self._script.handles_sigterm:
            self.is_stuck = True
            self._cluster.clock.after(0.01, self.exit, -signum)
        elif signum is SIGTERM and self._script.handler_seconds and not self.is_stuck:
            self._processes.emit(events.HandlerChanged(self.local_rank, events.Handler.RUNNING))
            self._in_handler_since = self._cluster.clock.now
            self._save(self._script.handler_seconds)

    def on_killed(self):
        if self.is_saving:
            self._cluster.rules.on_save_cut(
                self._processes, self._cluster.clock.now - self._in_handler_since
            )
        self.is_stuck, self.is_saving = True, False

    def on_release(self):
        if self._is_held:
            self._is_held = False
            self._return_from_step()

    def exit(self, status):
        if self.is_alive:
            self.is_alive = False
            if self._script.handler_seconds:
                self._processes.emit(events.HandlerChanged(self.local_rank, events.Handler.IDLE))
            self._processes.on_exit(self, status)
            if status or self.stderr:
                self._cluster.on_worker_death(self._processes.assignment)

    # Its script.

    def _init(self):
        if self.is_alive:
            self._processes.ask(self, Hello(is_init=True), self._report)

    def _report(self, briefing):
        report = Report(Runtime.TORCH, "nccl", 0.0, (), briefing.assignment.mesh, (self.rank,))
        self._processes.ask(self, report, lambda _: self._recall())

    def _recall(self):
        if self._script.decides:
            self._processes.ask(self, RecallValue("seed", timeout=600), self._decide)
        else:
            self._train()

    def _decide(self, recalled):
        if recalled.value is not None:
            self._use_seed(recalled.value)
            return
        seed, name = (b"%d" % self.pid, "seed") if self.rank == 0 else (b"", "")
        self._processes.ask(self, EnterBarrier("decide", 600, seed, name), self._leave_decide)

    def _leave_decide(self, reply):
        if isinstance(reply, Passed):
            self._use_seed(max(each.payload for each in reply.variants))
        else:
            self.fail(f"BarrierTimeout: {reply.message}")

    def _use_seed(self, seed):
        self._cluster.rules.on_seed(seed)
        self._train()

    def _save(self, seconds):
        self.is_stuck = self.is_saving = True
        self._cluster.clock.after(seconds, self._end_save)

    def _end_save(self):
        if self.is_alive and self.is_saving:
            self.is_saving = False
            if self._script.disk_is_full:
                self._cluster.rules.on_save_failed(self._processes)
                self.stderr = traceback("OSError: No space left on device")
            self.exit(1 if self.stderr else 0)

    def _train(self):
        self._cluster.clock.after(self._script.costs.step, self._step)

    def _step(self):
        if not self.is_alive or self.is_stuck:
            return
        if self._cluster.training_is_over and not self._script.always:
            self._cluster.rules.on_finished(self._processes.assignment, self.rank)
            self.exit(0)
            return
        calls, has_handler = self.counter.calls + 1, self._script.handles_sigterm
        step = self._cluster.saved_step = self._first_step + calls
        self.counter = events.StepCounter(
            calls,
            step,
            True,
            handles_sigterm=has_handler,
            first_step=self.counter.first_step or step,
        )
        if (self.rank, calls, self._script.always) == (0, 2, "raise"):
            self.fail("ValueError: bad")
            return
        if (self.rank, calls, self._script.always) == (0, 2, "sigterm"):
            self._processes.ask(self, Signalled(), lambda _: None)
        self._return_from_step()

    def _return_from_step(self):
        order, calls = self._processes.step_order, self.counter.calls
        if order == HELD:
            self._is_held = True
        elif 0 < order <= calls:
            assert calls == order, f"rank {self.rank} was past step {order} when told to stop there"
            self.counter = self.counter._replace(saw_stop=True)
            self._save(0.2)
        elif self._script.has_barrier and calls == BARRIER_STEP:
            self._cluster.rules.on_barrier_entered(self._processes.assignment, self.rank)
            self._processes.ask(self, EnterBarrier("checkpoint", timeout=6), self._leave_barrier)
        else:
            self._train()

    def _leave_barrier(self, reply):
        if isinstance(reply, Passed):
            self._cluster.rules.on_barrier_passed(self._processes.assignment)
            self._train()
        else:
            self.fail(f"BarrierTimeout: {reply.message}")
