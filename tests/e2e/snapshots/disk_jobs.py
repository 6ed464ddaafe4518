"""Launches of one small script that share a folder of snapshots."""

import os
import signal

from meshcoord_common import snapshot_files
from tests.support.harness import LONG_LAST_CALL, free_port, wait_until

# Its state is the sum of its steps. It ends at the step in the file `last`. If there is a file
# `hold`, it stays at that step, and takes no snapshot of those before.
SCRIPT = """
    import os, time, cues, numpy, meshcoord

    def number_in(name):
        return int(open(name).read()) if os.path.exists(name) else None

    session = meshcoord.init(groups=False)
    state = {"same": numpy.zeros(int(os.environ.get("SIZE", 100_000)))}
    if "ELASTIC" not in os.environ:
        state["own"] = numpy.full(100, 1000 * session.rank)
    if "DRY" in os.environ:
        raise SystemExit
    kept = session.restore(state, newer_than=number_in("checkpoint"))
    assert "BUG" not in os.environ or not kept
    done = kept.step if kept else 0
    cues.tell(start=done, generation=session.generation, pid=os.getpid())
    while not session.should_stop and done < (number_in("last") or 10**9):
        if (hold := number_in("hold")) is None or done < hold:
            done += 1
            for array in state.values():
                array += done
            if hold in (None, done):
                session.snapshot(done, state)
            session.barrier()
            print("took", done)
        if done == number_in("crash") and session.rank == 0:
            raise RuntimeError("a bug")
        time.sleep(0.01)
        session.step(done)
    total = done * (done + 1) // 2
    assert (state["same"] == total).all()
    assert "own" not in state or (state["own"] == 1000 * session.rank + total).all()
"""

# In an agent, it holds up each write of a snapshot's tensors for as long as a file is there.
FREEZER = """
    import os, time

    usual = os.sendfile

    def sendfile(target, *rest):
        if os.readlink(f"/proc/self/fd/{target}").endswith(".safetensors"):
            while os.path.exists(os.environ.get("FROZEN_BY", "")):
                open("is-frozen", "w").close()
                time.sleep(0.02)
        return usual(target, *rest)

    os.sendfile = sendfile
    from meshcoord_agent.snapshots.disk import threads
    threads._SLOW_SECONDS = 1.0
    from meshcoord_agent.cli import main
    main()
"""


class Jobs:
    def __init__(self, lab):
        self.lab, self.folder = lab, lab.folder / "kept"
        self.script = lab.script(SCRIPT)

    def set(self, **numbers):
        for name, number in numbers.items():
            if number is None:
                (self.lab.folder / name).unlink(missing_ok=True)
            else:
                os.rename(
                    self.lab.folder / self.lab.write("new", str(number)), self.lab.folder / name
                )

    def launch(self, hosts="ab", *flags, every=300, arguments=(), env=(), frozen=""):
        """As torchrun would be. The first agent runs the coordinator."""
        where = ("--nnodes", len(hosts), "--master-addr", "127.0.0.1", "--master-port", free_port())
        command = (*where, "--job", "job", *self.flags(every), *flags)
        return [
            self.start(
                (*command, "--node-rank", rank, "--host-id", host, self.script, *arguments),
                env,
                host in frozen,
            )
            for rank, host in enumerate(hosts)
        ]

    def join(self, hosts, *flags, every=300, nnodes=2, env=(), frozen=""):
        """With `coordinator serve`."""
        command = ("--coordinator", self.lab.address, "--job", "job", "--nnodes", nnodes)
        command += (*self.flags(every), LONG_LAST_CALL, *flags)
        return [
            self.start((*command, "--host-id", host, self.script), env, host in frozen)
            for host in hosts
        ]

    def start(self, command, env, may_freeze):
        if not may_freeze:
            return self.lab.meshrun(*command, env=env)
        env = {**dict(env), "FROZEN_BY": "freeze"}
        return self.lab.python(self.lab.write("freezer.py", FREEZER), *command, env=env)

    def flags(self, every):
        return "--snapshot-dir", self.folder, "--snapshot-dir-every", every

    def steps(self):
        """Of the snapshots on disk, the newest first."""
        found = snapshot_files.scan(self.folder)[0] if self.folder.exists() else []
        return [each.manifest.step for each in found]

    def write_until(self, step):
        self.set(hold=step)
        wait_until(lambda: self.steps()[:1] == [step], f"step {step}", self.steps)

    def leave(self, *steps):
        """A folder with these steps, from a job that is stopped."""
        self.set(hold=steps[0])
        agents = self.launch(every=0.1)
        for step in steps:
            self.write_until(step)
        for agent in agents:
            agent.signal(signal.SIGTERM)
        for agent in agents:
            agent.exits(143)

    def resumes_from(self, hosts="ab", *flags, **settings):
        """Run it to its end, which checks the state. Returns its first step, and what it said."""
        self.set(hold=None, crash=None, last=max(self.steps(), default=0) + 5)
        agents = [agent.exits(0) for agent in self.launch(hosts, *flags, **settings)]
        [start] = {facts["start"] for agent in agents for facts in agent.facts}
        return start, agents[0].err
