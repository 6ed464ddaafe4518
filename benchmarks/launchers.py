"""Ways to run a script on 2 hosts x 4 devices over loopback. Each gives a way to start a host."""

import os
import time
from pathlib import Path

from tests.support.harness import BIN, free_port, wait_until

HERE = Path(__file__).parent
# With 1, the agent has a core beside torch's import, as on any real host.
HOSTS, DEVICES = int(os.environ.get("LAUNCH_HOSTS", 2)), 4
# So that the next fault strikes a job whose start is over. meshrun makes its standbys then.
SETTLING_SECONDS = 5


def shape(devices):
    return [f"--nnodes={HOSTS}", f"--nproc-per-node={devices}", "--max-restarts=3"]


def meshrun(lab, *flags, devices=DEVICES):
    """Its coordinator is a service, so it is up before the clock starts. It stores to SQLite."""
    lab.serve()
    ours = (f"--coordinator={lab.address}", *shape(devices), *flags)

    def start(number, *command, env=()):
        return lab.meshrun(*ours, f"--host-id=host{number}", *command, env=env)

    return start


def torchrun(lab, devices=DEVICES):
    flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint={lab.address}", "--local-addr=127.0.0.1"]
    # With its default of sharing the rendezvous store, torchrun doesn't recover from a crash.
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def start(number, *command, env=()):
        hosting = f"--rdzv-conf=is_host={int(number == 0)}"
        arguments = (*flags, hosting, *shape(devices), *command)
        return lab.start(BIN / "torchrun", *arguments, env=variables | dict(env))

    return start


def floor(lab):
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORTS": f"{free_port()} {free_port()}",
        "WORLD_SIZE": str(HOSTS * DEVICES),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    script = HERE / "workers/floor.py"
    return lambda number, *command: lab.python(script, number, DEVICES, *command, env=variables)


class Log:
    """Where the scripts in workers/ note when their first collective returned."""

    def __init__(self, lab, world):
        self.path, self._world, self._generations = lab.folder / "log", world, 0
        self.pids = {}
        self.path.touch()

    def seconds_for(self, action):
        """From the action until the last rank of the next generation has got there."""
        began, seen = time.monotonic(), self._generations * self._world
        action()
        wait_until(lambda: len(self._rows()) >= seen + self._world, "the next generation")
        rows, self._generations = self._rows()[seen:], self._generations + 1
        self.pids = {int(rank): int(pid) for _, rank, pid in rows}
        ended = max(float(row[0]) for row in rows)
        time.sleep(SETTLING_SECONDS)
        return ended - began

    def _rows(self):
        return [line.split() for line in self.path.read_text().splitlines()]
