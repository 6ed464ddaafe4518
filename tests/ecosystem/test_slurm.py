"""The scripts in deploy/slurm, on a real two-node Slurm in a network namespace of its own."""

import os
import re
import secrets
import shutil

import pytest

from tests.support.harness import ROOT, wait_until

pytestmark = pytest.mark.ecosystem

CONFIGURATION = """
    ClusterName=test
    SlurmctldHost={machine}(127.0.0.1)
    AuthInfo=socket={tmp}/munge,cred_expire=5
    SlurmUser=root
    StateSaveLocation={folder}
    SlurmdSpoolDir={tmp}/%n
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/%n.pid
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    MailProg=/bin/true
    ReturnToService=2
    SchedulerParameters=sched_interval=1,batch_sched_delay=0
    NodeName=node1 NodeHostname=one NodeAddr=127.0.0.1 Port=17001
    NodeName=node2 NodeHostname=two NodeAddr=127.0.0.1 Port=17002
    PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, lab, machine):
        self._lab, self.machine, tmp = lab, machine, lab.environment["TMPDIR"]
        settings = CONFIGURATION.format(machine=machine.namespace, folder=lab.folder, tmp=tmp)
        lab.environment["SLURM_CONF"] = str(lab.folder / lab.write("slurm.conf", settings))
        # Nothing here uses cgroups, but slurmd would look for them, and needs D-Bus for v2.
        lab.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n")
        (key := lab.folder / "munge.key").write_bytes(secrets.token_bytes(64))
        files = (f"--{kind}-file={lab.folder}/munge.{kind}" for kind in ("pid", "seed"))
        munge = ("--foreground", "--force", f"--socket={tmp}/munge", f"--key-file={key}", *files)
        lab.start("munged", *munge, inside=machine).wait_for("Created .* work threads")
        lab.start("slurmctld", "-D", inside=machine).wait_for("Running as primary")
        for node in ("node1", "node2"):
            lab.start("slurmd", "-D", "-N", node, inside=machine)
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%D %t") == "2 idle")

    def run(self, *command, **settings):
        return self._lab.start(*command, inside=self.machine, **settings).exits(0).out.strip()

    def submit(self, name, *arguments, minutes=60, **settings):
        flags = ("--parsable", "--nodes=2", f"--time={minutes}", "--output=output")
        return self.run("sbatch", *flags, ROOT / "deploy/slurm" / name, *arguments, **settings)

    @property
    def output(self):
        file = self._lab.folder / "output"
        return file.read_text() if file.exists() else ""

    def until_output(self, text, times=1):
        wait_until(lambda: self.output.count(text) >= times, text, lambda: self.output)

    def until(self, job, *states):
        def shown():
            text = self.run("scontrol", "show", "job", job)
            return re.search(r"JobState=(\w+)", text)[1] in states and text

        return wait_until(shown, states, lambda: self.output)


@pytest.fixture
def slurm(network, lab):
    lab.environment["PATH"] += ":/usr/sbin"
    for tool in ("munged", "slurmctld", "slurmd", "sbatch"):
        if not shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin"):
            pytest.skip(f"{tool} isn't installed")
    yield Slurm(lab, network.machine())
    # Slurm's step daemons are no children of ours, and a failed test may have left one a job.
    for process in lab.living():
        process.kill()


TRAINS = """
    import os, signal, time, meshcoord, torch, torch.distributed as dist
    signal.signal(signal.SIGUSR1, lambda *_: print("got USR1"))
    with meshcoord.init() as s:
        state = {"total": torch.zeros(1, dtype=torch.long)}
        start = kept.step if (kept := s.restore(state)) else 0
        for step in range(start + 1, 10**6):
            dist.all_reduce(done := torch.tensor(int(os.path.exists("finish"))))
            assert state["total"].add_(step) == step * (step + 1) // 2
            s.snapshot(step, state)
            s.step(step)
            if step == start + 1:
                print(f"training from {start} in a world of {s.world_size}")
            if s.should_stop:
                print(f"stopped at {step};")
            if done or s.should_stop:
                break
            time.sleep(0.02)
"""


def test_srun_meshrun_needs_no_addresses_and_scancel_signals_get_through(lab, slurm):
    job = slurm.submit("simple.sbatch", lab.script(TRAINS))
    slurm.until_output("training from 0 in a world of 2", times=2)
    assert "rank 1 on host node2" in slurm.output
    slurm.run("scancel", "--signal=USR1", job)
    slurm.until_output("got USR1", times=2)
    slurm.run("scancel", "--signal=TERM", job)
    assert "ExitCode=143:0" in slurm.until(job, "FAILED", "COMPLETED")
    first, second = re.findall(r"stopped at \d+;", slurm.output)
    assert first == second

    lab.cue("finish")
    assert "ExitCode=0:0" in slurm.until(slurm.submit("simple.sbatch", "train.py"), "COMPLETED")


@pytest.mark.timeout(300)
def test_the_resilient_script_outlives_its_time_limit_and_survives_a_lost_agent(lab, slurm):
    lab.serve(inside=slurm.machine)
    coordinator = {"MESHCOORD_COORDINATOR": lab.address}
    # Its signal comes two minutes before the limit, or up to half a minute sooner.
    job = slurm.submit(
        "resilient.sbatch", "--nproc-per-node=2", lab.script(TRAINS), minutes=3, env=coordinator
    )
    slurm.until_output("training from 0 in a world of 2", times=2)
    slurm.until_output("waits as a spare")
    slurm.until_output("stopped at", times=2)
    [step] = set(re.findall(r"stopped at (\d+);", slurm.output))

    slurm.until_output(f"training from {step} in", times=2)
    assert f"restored step {step} from disk" in slurm.output
    slurm.until_output("waits as a spare", times=2)
    node = re.findall(r"ranks 0-1 on host (node\d)", slurm.output)[-1]
    [active] = [process for process in lab.living() if is_agent_on(process, node)]
    active.terminate()
    slurm.until_output("training from", times=6)
    lab.cue("finish")
    assert "Restarts=1" in slurm.until(job, "COMPLETED")


def test_a_line_typed_in_a_steps_shell_is_one_host_and_srun_in_it_spans_the_nodes(lab, slurm):
    lab.script("import os; print('world of', os.environ['WORLD_SIZE'])")
    keyboard, terminal = os.openpty()
    with open(keyboard, "w") as typed, open(terminal) as ours:
        command = ("srun", "--nodes=2", "--pty", "bash", "--norc")
        shell = lab.start(*command, inside=slurm.machine, stdin=ours, stdout=ours)
        print("meshrun train.py >> output", file=typed, flush=True)
        slurm.until_output("world of 1")
        print("srun --overlap --nodes=2 meshrun train.py >> output; exit", file=typed, flush=True)
        shell.exits(0)
    assert re.findall(r"world of (\d)", slurm.output) == ["1", "2", "2"]


def is_agent_on(process, node):
    is_agent = process.info["environ"].get("SLURMD_NODENAME") == node
    return is_agent and process.is_running() and process.name() == "meshrun"
