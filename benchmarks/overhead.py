"""What the launcher itself costs: to start, and while a script trains."""

import subprocess
import sys
import time
from functools import partial

import psutil

from benchmarks.figures import measure
from benchmarks.launchers import HOSTS, meshrun, torchrun
from tests.support.harness import BIN, scratch_lab, wait_until

WATCHED_SECONDS = 10
SCRIPT = """
    import time, meshcoord
    with meshcoord.init() as session:
        for step in range(10_000):
            time.sleep(0.1)
            session.step(step)
            print(f"step {step} of rank {session.rank}")
"""


def milliseconds(*command):
    began = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    return 1000 * (time.monotonic() - began)


def trial(launcher):
    figures = {"--help, ms": milliseconds(BIN / launcher.__name__, "--help")}
    if launcher is meshrun:
        for code in ("pass", "import meshcoord"):
            figures[f"python -c '{code}', ms"] = milliseconds(sys.executable, "-c", code)
    with scratch_lab(sweep=True) as lab:
        start, script = launcher(lab), lab.script(SCRIPT)
        hosts = [start(number, script) for number in range(HOSTS)]
        wait_until(lambda: all("step 10 " in host.out for host in hosts), "training")
        agent = psutil.Process(hosts[-1].pid)  # torchrun's first one also runs its store.
        agent.cpu_percent()
        time.sleep(WATCHED_SECONDS)
        figures["agent, % of a core"] = agent.cpu_percent()
        figures["agent, MB resident"] = agent.memory_info().rss / 1e6
    return figures


if __name__ == "__main__":
    trials = {each.__name__: partial(trial, each) for each in (torchrun, meshrun)}
    measure("overhead", "With 4 workers a host, each printing 10 lines a second", trials)
