"""Real agent cores and a real coordinator core, connected in memory, with every rule checked."""

import itertools

from meshcoord_coordinator.core.hosts.absence import CUT_OFF_SECONDS
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.job import Accelerator, Host, JobSpec, Phase, Trait
from meshcoord_protocol.mesh import Mesh
from tests.simulation.clock import Clock
from tests.simulation.coordinator import SimulatedCoordinator
from tests.simulation.disk import Folder
from tests.simulation.host import SimulatedHost
from tests.simulation.processes import SimulatedProcesses
from tests.simulation.rules import Rules
from tests.simulation.snapshots import SimulatedSnapshots
from tests.simulation.training import Training
from tests.simulation.transcript import NoTranscript, Transcript
from tests.simulation.worker import Script

_TIMEOUTS = {"join_timeout": 15, "hang_timeout": 8, "last_call": 0.5}
_PLAIN_SCRIPT = Script()


class SimulatedCluster:
    def __init__(
        self, script=_PLAIN_SCRIPT, random=None, records=True, mesh="dp=-1", clock=None, **spec
    ):
        self.spec = JobSpec(mesh=Mesh.parse(mesh), **_TIMEOUTS | spec)
        self.script = script
        self.training_is_over = False
        self.saved_step = 0
        self.clock = clock or Clock(random)
        self.folder = Folder()
        self.training = Training(self)
        self.transcript = Transcript(self.clock) if records else NoTranscript()
        self.rules = Rules(self)
        self.coordinator = SimulatedCoordinator(self)
        self.hosts = []
        self.pids, self.ports = itertools.count(100), itertools.count(5000)

    @property
    def record(self):
        return self.coordinator.job.record

    @property
    def living_hosts(self):
        return [host for host in self.hosts if host.is_alive]

    def add_host(self, name, devices=2, torch="2.13", gpu_fault="", **more):
        agent = f"agent-{len(self.hosts)}"
        gpus = [Accelerator(index, f"GPU-{agent}-{index}") for index in range(devices)]
        gpus[0] = Accelerator(0, gpus[0].id, fault=gpu_fault)
        traits = (Trait("torch", torch),)
        offer = Host(
            name, agent, devices, "10.0.0.1", accelerators=tuple(gpus), traits=traits, **more
        )
        self.hosts.append(SimulatedHost(self, offer))
        return self.hosts[-1]

    def new_snapshots(self, host):
        return SimulatedSnapshots(self, host)

    def new_processes(self, host, assignment):
        return SimulatedProcesses(self, host, assignment)

    def start(self, *names, **offer):
        """Add these hosts, and wait until the job trains."""
        hosts = [self.add_host(name, **offer) for name in names]
        self.run_until_training()
        return hosts

    def cut_off_coordinator(self, seconds, error=None):
        """Its hosts notice the link's return at different times."""
        self.transcript.note(f"the coordinator's link is cut for {seconds} s")
        for host in self.living_hosts:
            host.cut_off(seconds + min(1.0, self.clock.duration(0.4)), error)
        self.rules.on_coordinator_cut_off(seconds + 1)

    def replace_coordinator(self, after=0.1, from_backup=False):
        self.transcript.note("the coordinator dies, and another takes over")
        self.coordinator.crash()
        for host in self.hosts:
            if host.stream:
                host.on_stream_error(Unavailable("can't reach a coordinator."))
        self.clock.after(after, self.coordinator.recover, from_backup)

    def on_worker_death(self, assignment):
        """Its peers are those that it met. After a backup, two starts may have one number."""
        for host in self.hosts:
            if host.processes and host.processes.assignment.rendezvous == assignment.rendezvous:
                for worker in host.workers:
                    worker.lose_peer()

    def run_until(self, condition, seconds=120):
        assert self.clock.run(seconds, condition), f"it never happened:\n{self.transcript}"

    def run_until_training(self, generation=0):
        def all_have_stepped():
            ours = [h for h in self.hosts if h.processes and h.processes.generation == generation]
            is_running = (self.record.phase, self.record.generation) == (Phase.RUNNING, generation)
            return is_running and all(w.counter.calls for host in ours for w in host.workers)

        self.run_until(all_have_stepped)

    def finish(self):
        """Let the workers finish, and wait for the job and every agent to end."""
        self.training_is_over = True
        self.run_until(lambda: not self.living_hosts, seconds=1800)
        if self.coordinator.events:  # Otherwise no agent has reached it, and there is no job.
            self.run_until(lambda: self.record.outcome, seconds=2 * CUT_OFF_SECONDS)
        return self.record.outcome
