"""The agent's core alone: events go in, and the test reads the effects."""

from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from meshcoord_agent.core import effects, events
from meshcoord_agent.core.events import Raised
from meshcoord_agent.core.machine import AgentCore
from meshcoord_agent.core.settings import Settings
from meshcoord_agent.core.workers import WorkerState
from meshcoord_protocol.agent import Halt, HostStatus, Prepare, Stage, Start, Urgency, Wait, Welcome
from meshcoord_protocol.errors import OutcomeUnknown, Unavailable, UsageError
from meshcoord_protocol.failure import Exits, FailureKind
from meshcoord_protocol.job import Accelerator, Assignment, JobSpec, Mode, Rendezvous
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.snapshots import Copying
from meshcoord_protocol.worker import Delegation, Meet, Met, WorkerRequest

LOST_PEER = b"Traceback (most recent call last):\n  File x\nRuntimeError: ncclRemoteError\n"


class Agent:
    """Host a, with ranks 0 and 1 of 4."""

    def __init__(self, **settings):
        self.core = AgentCore(Settings("job", JobSpec(nnodes=2), **settings), now=0)
        self.now = 0.0
        self.counters = [events.StepCounter()] * 2
        self.effects = []
        self.order(Welcome("run", "a", 1))

    def feed(self, *happened):
        for event in happened:
            self.effects += self.core.advance(event, self.now, self.counters)

    def order(self, order):
        self.feed(events.OrderReceived(order))

    def wait(self, seconds):
        until = self.now + seconds
        while self.core.deadline <= until:
            self.now = self.core.deadline
            self.feed(events.Tick())
        self.now = until

    def assign(self, generation):
        there, mesh = Rendezvous("10.0.0.2", 5000, True, "b"), Mesh.parse("dp=4")
        self.order(Start(Assignment(generation, mesh, Mode.PER_DEVICE, 0, 2, 0, 2, "", there, 0)))

    def start(self):
        self.assign(0)
        self.feed(events.KeeperReady(), events.WorkerStarted(0, 100), events.WorkerStarted(1, 101))
        return self

    def did(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    @property
    def status(self):
        sent = [effect.update for effect in self.did(effects.Send)]
        return [update for update in sent if isinstance(update, HostStatus)][-1]

    @property
    def states(self):
        return [worker.state for worker in self.core.generation.workers.all]


def test_workers_are_started_one_at_a_time_and_reported_together():
    agent = Agent()
    agent.assign(0)
    agent.feed(events.KeeperReady())
    assert agent.states == [WorkerState.STARTING, WorkerState.NOT_STARTED]
    agent.feed(events.WorkerStarted(0, 100))
    assert agent.did(effects.StartWorker) == [effects.StartWorker(0), effects.StartWorker(1)]
    assert agent.did(effects.Send) == []
    agent.feed(events.WorkerStarted(1, 101))
    assert (agent.status.stage, len(agent.status.workers)) == (Stage.RUNNING, 2)


def test_a_prompt_halt_gives_a_worker_half_a_second_between_sigterm_and_sigkill():
    agent = Agent().start()
    agent.order(Halt(0, Urgency.PROMPT))
    assert [each.signum for each in agent.did(effects.SignalWorker)] == [SIGTERM, SIGTERM]
    agent.wait(0.49)
    assert not agent.did(effects.CloseGeneration)
    agent.wait(0.02)
    assert agent.did(effects.CloseGeneration)
    agent.feed(events.GenerationClosed())
    assert (agent.status.stage, agent.status.failure) == (Stage.HALTED, None)


@pytest.mark.parametrize(
    ("has_ended", "timeout", "seconds"), [(False, None, 5), (True, 600, 30), (True, 9, 9)]
)
def test_a_patient_halt_waits_longer_for_a_script_that_has_ended(has_ended, timeout, seconds):
    agent = Agent(shutdown_timeout=timeout).start()
    agent.order(Halt(0, Urgency.PATIENT))
    if has_ended:
        agent.feed(events.ScriptReturned(1, 0, has_peers=True, has_trained=True))
    agent.wait(seconds - 0.1)
    assert not agent.did(effects.SignalWorker)
    agent.wait(0.2)
    assert len(agent.did(effects.SignalWorker)) == 2


def test_a_worker_that_survives_sigterm_only_through_step_is_killed_at_once():
    agent = Agent().start()
    agent.counters = [events.StepCounter(5, 5, True, handles_sigterm=has) for has in (False, True)]
    agent.order(Halt(0, Urgency.PROMPT))
    assert [each.signum for each in agent.did(effects.SignalWorker)] == [SIGKILL, SIGTERM]


def test_the_next_generation_waits_for_workers_that_are_slow_to_die():
    agent = Agent().start()
    agent.assign(1)
    agent.wait(20)
    assert len(agent.did(effects.OpenGeneration)) == 1
    assert sum("to leave the kernel" in each.message for each in agent.did(effects.Say)) == 1
    agent.feed(events.GenerationClosed())
    assert agent.did(effects.OpenGeneration)[1].assignment.generation == 1


@pytest.mark.parametrize("exit_comes_first", [False, True])
def test_a_worker_that_lost_a_peer_is_a_victim_even_if_it_then_exits_with_0(exit_comes_first):
    agent = Agent().start()
    output, exited = events.OutputCollected(0, None, stderr=LOST_PEER), events.WorkerExited(0, 0)
    agent.feed(events.ScriptFailed(0, Raised("RuntimeError: ncclRemoteError", is_uncaught=True)))
    if exit_comes_first:
        agent.feed(exited, output, events.OutputCollected(0, 0, stderr=LOST_PEER))
    else:
        agent.feed(output, exited)
    assert agent.core.generation.status.exits == Exits(victims=(0,))
    assert agent.states[0] is WorkerState.FAILED


@pytest.mark.parametrize("agent_is_signalled", [False, True])
def test_a_workers_death_by_sigterm_is_a_failure_unless_ours_follows(agent_is_signalled):
    agent = Agent().start()
    agent.feed(events.WorkerExited(0, -SIGTERM))
    agent.wait(0.05)
    if agent_is_signalled:
        agent.feed(events.EndingSignal(SIGTERM))
    agent.wait(0.1)
    assert agent.states[0] is (
        WorkerState.STOPPED if agent_is_signalled else WorkerState.DIAGNOSING
    )


def test_a_second_ctrl_c_kills_the_workers():
    agent = Agent().start()
    agent.feed(events.EndingSignal(SIGINT))
    agent.wait(1)
    assert not agent.did(effects.CloseGeneration)
    agent.feed(events.EndingSignal(SIGINT), events.GenerationClosed())
    assert agent.did(effects.Exit)[0].ending.exit_code == 128 + SIGINT


@pytest.mark.parametrize("error", [UsageError("Phase 9 is unknown."), Unavailable("no answer.")])
def test_no_error_on_the_stream_ends_healthy_workers(error):
    agent = Agent().start()
    for _ in range(100):
        agent.feed(events.StreamFailed(error))
        agent.wait(10)
    assert not agent.did(effects.SignalWorker | effects.CloseGeneration | effects.Exit)

    agent.feed(events.WorkerExited(0, 0), events.WorkerExited(1, 0))
    for _ in range(30):
        agent.wait(1)
        agent.feed(events.StreamFailed(error))
    agent.feed(events.GenerationClosed())
    assert isinstance(agent.did(effects.Exit)[0].ending, OutcomeUnknown)


def test_a_refusal_before_there_are_workers_ends_the_agent_at_once():
    agent, refusal = Agent(), UsageError("other settings")
    agent.feed(events.StreamFailed(refusal))
    assert agent.did(effects.Exit) == [effects.Exit(refusal)]


@pytest.mark.parametrize("next_order", ["wait", "start"])
def test_a_rendezvous_is_closed_when_its_generation_has_passed(next_order):
    agent, prepare = Agent(), Prepare(0, "10.0.0.1")
    agent.order(prepare)
    agent.feed(events.RendezvousOpened(prepare, 5000, hosted=True))
    if next_order == "wait":
        agent.order(Wait("as a spare", generation=1))
        assert agent.did(effects.CloseRendezvous)
    agent.assign(1)
    kinds = [type(each) for each in agent.did(effects.CloseRendezvous | effects.OpenGeneration)]
    assert kinds == [effects.CloseRendezvous, effects.OpenGeneration]


def test_a_rendezvous_stays_open_while_its_generation_is_planned_again():
    agent, prepare = Agent(), Prepare(0, "10.0.0.1")
    agent.order(prepare)
    agent.feed(events.RendezvousOpened(prepare, 5000, hosted=True))
    agent.order(Wait("a backup was restored", generation=0))
    agent.order(prepare)
    assert agent.did(effects.CloseRendezvous | effects.OpenRendezvous) == [
        effects.OpenRendezvous(prepare)
    ]


def test_a_halt_after_a_failure_waits_a_second_at_most_for_a_sick_driver():
    agent = Agent(accelerators=(Accelerator(0, "GPU-0"),)).start()
    agent.feed(events.GenerationBroke("the keeper process died"), events.GenerationClosed())
    assert agent.did(effects.CheckHealth)
    assert agent.status.stage is Stage.RUNNING
    agent.wait(1)
    assert (agent.status.stage, agent.status.failure.kind) == (Stage.HALTED, FailureKind.INIT)


OUT_OF_MEMORY = Raised("torch.OutOfMemoryError: CUDA out of memory", is_uncaught=True)


def fail_script(agent, raised):
    agent.feed(events.HandlerChanged(0, events.Handler.CLEANING_UP), events.ScriptFailed(0, raised))


def test_a_script_that_cannot_exit_is_ended_within_five_seconds_of_its_error():
    agent = Agent(shutdown_timeout=600).start()
    fail_script(agent, OUT_OF_MEMORY)
    agent.feed(events.HandlerChanged(0, events.Handler.IDLE))
    agent.wait(2)
    assert agent.did(effects.CollectOutput) == [effects.CollectOutput(0, None)]
    agent.feed(events.OutputCollected(0, None))
    assert agent.status.failure.detail == OUT_OF_MEMORY.detail
    agent.order(Halt(0, Urgency.PROMPT))
    agent.wait(0.5)
    assert agent.did(effects.CloseGeneration)


def test_a_scripts_report_counts_even_if_its_exit_overtakes_it():
    agent = Agent().start()
    agent.feed(events.WorkerExited(0, 1))
    fail_script(agent, OUT_OF_MEMORY)
    agent.feed(events.OutputCollected(0, 1))
    assert agent.status.failure.detail == OUT_OF_MEMORY.detail


def test_a_victims_threads_hold_up_no_restart():
    agent = Agent().start()
    fail_script(agent, Raised("RuntimeError: ncclRemoteError", is_uncaught=True))
    agent.order(Halt(0, Urgency.PROMPT))
    agent.wait(0.5)
    assert [each.local_rank for each in agent.did(effects.SignalWorker)] == [0, 1]
    assert agent.did(effects.CloseGeneration)


def test_a_driver_that_stops_answering_makes_its_devices_unhealthy():
    agent = Agent(accelerators=(Accelerator(0, "GPU-0"),)).start()
    agent.wait(121)
    assert agent.status.health.unhealthy[0].fault == "its driver has not answered for 60 s"
    agent.feed(events.HealthChecked(()))
    agent.wait(1)
    assert agent.status.health.unhealthy == ()


@pytest.mark.parametrize("ending", ["it is done", "the halt turns urgent"])
def test_a_leaving_host_has_not_halted_until_it_has_handed_over_its_snapshot(ending):
    agent = Agent().start()
    agent.order(Copying(0, "10.0.0.1", hand_over=True))
    agent.order(Halt(0, Urgency.PROMPT))
    agent.wait(1)
    agent.feed(events.GenerationClosed())
    agent.wait(1000)
    assert (len(agent.did(effects.HandOver)), agent.status.stage) == (1, Stage.RUNNING)
    if ending == "it is done":
        agent.feed(events.HandedOver())
    else:
        agent.order(Halt(0, Urgency.NOW))
    assert agent.status.stage is Stage.HALTED


def test_one_worker_meets_the_other_hosts_for_all_and_the_rest_get_its_outcome():
    agent = Agent().start()
    agent.feed(events.WorkerAsked(1, WorkerRequest(1, Meet("init", "gpu1"))))
    assert agent.did(effects.Answer) == []
    agent.feed(events.WorkerAsked(2, WorkerRequest(0, Meet("init", "gpu0"))))
    assert agent.did(effects.Answer) == [effects.Answer(2, Delegation((0, 1), ("gpu0", "gpu1")))]
    agent.feed(events.WorkerAsked(3, WorkerRequest(0, Met("it went wrong"))))
    assert effects.Answer(1, Met("it went wrong")) in agent.did(effects.Answer)


def test_a_worker_that_is_late_to_meet_holds_up_no_other_for_long():
    agent = Agent().start()
    agent.feed(events.WorkerAsked(1, WorkerRequest(1, Meet("init", ""))))
    agent.wait(2)
    assert agent.did(effects.Answer) == [effects.Answer(1, Delegation((1,), ("",)))]


def test_a_coordinator_that_was_away_hears_how_long_ago_a_worker_failed():
    agent = Agent().start()
    agent.feed(events.WorkerExited(0, 7), events.OutputCollected(0, 7))
    assert (bool(agent.status.failure), agent.status.failure_age) == (True, 0)
    agent.wait(38)
    agent.order(Welcome("run", "a", 2))
    assert agent.status.failure_age == 38


@pytest.mark.parametrize(("seconds", "is_told"), [(60, True), (3, False)])
def test_a_restart_that_loses_real_work_says_what_to_add(seconds, is_told):
    agent = Agent().start()
    for step in range(1, seconds + 1):
        agent.counters = [events.StepCounter(inferred=step)] * 2
        agent.wait(1)
    agent.order(Halt(0, Urgency.NOW))
    agent.feed(*(events.WorkerExited(rank, -SIGKILL) for rank in (0, 1)))
    agent.feed(events.ProcessGroupsEmpty(), events.GenerationClosed())
    agent.counters = [events.StepCounter()] * 2
    agent.assign(1)
    assert agent.core.generation.number == 1
    agent.feed(events.TrainingBeganAnew(), events.TrainingBeganAnew())
    told = [each for each in map(str, agent.effects) if "from its first step" in each]
    assert ["lost 60 steps" in each and "--snapshots" in each for each in told] == [True] * is_told
