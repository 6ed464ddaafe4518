"""`make demo`: train on two agents, kill a worker and then a whole host, and see the loss go on.

No checkpoint is written: the state comes from snapshots in the agents' memory.
Arguments are passed on to transformer.py. Everything stays on this machine, in a scratch folder.
"""

import contextlib
import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

BIN = Path(sys.executable).parent
SCRIPT = Path(__file__).with_name("transformer.py")
KILL_WORKER_AT, KILL_HOST_AT, VICTIM = 25, 50, 3


def narrate(text):
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}", flush=True)


@contextlib.contextmanager
def running(program, *arguments, **streams):
    print(f"$ {program} {shlex.join(map(str, arguments))}", flush=True)
    with subprocess.Popen([BIN / program, *arguments], text=True, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()


def ask(*arguments):
    return subprocess.check_output([BIN / "coordinator", *arguments], text=True)


def kill_a_worker():
    narrate("$ coordinator status demo")
    print(status := ask("status", "demo"), end="")
    pid = int(re.search(rf"(?m)^{VICTIM} .*?tp=\d+ +(\d+)", status)[1])
    narrate(f"$ kill -9 {pid}    # rank {VICTIM}, on host b")
    os.kill(pid, signal.SIGKILL)


def kill_a_host(agent):
    narrate(
        f"$ kill -9 {agent.pid}    # host b's agent, which takes its workers and memory with it"
    )
    agent.kill()


def main(stack):
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="meshcoord-demo-"))
    os.environ["MESHCOORD_TOKEN"] = secrets.token_hex()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # So that it needs no four GPUs where there is one.

    narrate("A coordinator, and two agents that stand in for two hosts:")
    serve = ("serve", "--listen", "127.0.0.1:0", "--store", f"sqlite:{scratch}/jobs.db")
    coordinator = stack.enter_context(running("coordinator", *serve, stderr=subprocess.PIPE))
    log = ""
    while not (listening := re.search(r"listening on (\S+),", log)):
        log += coordinator.stderr.readline() or sys.exit(log)
    os.environ["MESHCOORD_COORDINATOR"] = listening[1]
    print(f"$ export MESHCOORD_COORDINATOR={listening[1]}")

    job = shlex.split(
        "--job demo --nnodes 1:2 --nproc-per-node 2 --mesh dp=-1,tp=2 --max-restarts 1"
    )
    script = (os.path.relpath(SCRIPT), "--snapshots")
    a, b = (
        stack.enter_context(
            running("meshrun", *job, "--host-id", host, *script, *sys.argv[1:], **io)
        )
        for host, io in (("a", {"stdout": subprocess.PIPE}), ("b", {}))
    )
    print(flush=True)
    kills = [(KILL_WORKER_AT, kill_a_worker), (KILL_HOST_AT, lambda: kill_a_host(b))]
    has_recovered = True
    for line in a.stdout:
        print(line, end="", flush=True)
        has_recovered |= line.startswith("resumed")
        step = re.match(r"step +(\d+)", line)
        if step and has_recovered and kills and int(step[1]) >= kills[0][0]:
            kills.pop(0)[1]()
            has_recovered = False

    exit_code = a.wait()
    narrate("$ coordinator events demo")
    print(ask("events", "demo"), end="")
    return exit_code


if __name__ == "__main__":
    with contextlib.ExitStack() as cleanups:
        sys.exit(main(cleanups))
