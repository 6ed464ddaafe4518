"""Time launch and crash recovery, to the first collective, for meshrun and torchrun in one run.

Two agents on loopback run four workers each. A time ends when the last rank's all-reduce returns.
"""

import argparse
import contextlib
import os
import re
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
SCRIPT = Path(__file__).with_name("first_collective.py")
HOSTS, WORKERS = 2, 4
SHAPE = [f"--nnodes={HOSTS}", f"--nproc-per-node={WORKERS}", "--max-restarts=3"]
PATIENCE = 120


@contextlib.contextmanager
def process_tree(command, variables=(), **streams):
    environment = os.environ | dict(variables)
    with subprocess.Popen(command, env=environment, text=True, **streams) as process:
        try:
            yield process
        finally:
            tree = []
            with contextlib.suppress(psutil.NoSuchProcess):
                tree = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            for member in tree:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


@contextlib.contextmanager
def meshrun(scratch):
    """Its coordinator is a service, so it is up before the clock starts. It stores to SQLite."""
    token = {"MESHCOORD_TOKEN": secrets.token_hex()}
    serve = [BIN / "coordinator", "serve", "--listen=127.0.0.1:0", f"--store=sqlite:{scratch}/db"]
    with process_tree(serve, token, stderr=subprocess.PIPE) as coordinator:
        address = re.search(r"listening on (\S+),", coordinator.stderr.readline())[1]
        yield [BIN / "meshrun", f"--coordinator={address}", *SHAPE], token


@contextlib.contextmanager
def torchrun(scratch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    # With its default of sharing the rendezvous store, torchrun doesn't recover from the crash.
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    yield [BIN / "torchrun", *flags, f"--log-dir={scratch}", *SHAPE], variables


def await_generation(log, generation):
    """When its last rank finished the first collective, and each rank's pid."""
    world, deadline = HOSTS * WORKERS, time.monotonic() + PATIENCE
    while len(lines := log.read_text().splitlines()[generation * world :]) < world:
        if time.monotonic() > deadline:
            output = log.with_name("output").read_text()[-3000:]
            sys.exit(f"{output}\ngeneration {generation} did not start within {PATIENCE} s")
        time.sleep(0.05)
    rows = [line.split() for line in lines[:world]]
    return max(float(row[0]) for row in rows), {int(rank): int(pid) for _, rank, pid in rows}


def measure(launcher):
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command, variables = stack.enter_context(launcher(scratch))
        (log := scratch / "log").touch()
        output = stack.enter_context((scratch / "output").open("w"))

        launched = time.monotonic()
        for _ in range(HOSTS):
            agent = process_tree([*command, SCRIPT, log], variables, stdout=output, stderr=output)
            stack.enter_context(agent)
        running, pids = await_generation(log, 0)

        time.sleep(1)
        killed = time.monotonic()
        os.kill(pids[HOSTS * WORKERS - 1], signal.SIGKILL)
        recovered, _ = await_generation(log, 1)
        return {"launch": running - launched, "crash": recovered - killed}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # torch asks DNS for the name behind each TCPStore connection. That is not what we are timing.
    os.environ["RES_OPTIONS"] = "attempts:0"

    results = {torchrun: [], meshrun: []}
    for run in range(1, runs + 1):
        for launcher, times in results.items():
            times.append(measure(launcher))
            taken = ", ".join(f"{case} {seconds:.2f} s" for case, seconds in times[-1].items())
            print(f"run {run}, {launcher.__name__}: {taken}", file=sys.stderr)

    print(f"\nSeconds to the first collective, {HOSTS} hosts x {WORKERS} workers")
    print(f"Median (lowest to highest) of {runs} runs on {os.cpu_count()} cores\n")
    print(f"{'':8}{'torchrun':24}{'meshrun':24}ratio")
    for case in ("launch", "crash"):
        theirs, ours = ([times[case] for times in results[each]] for each in (torchrun, meshrun))
        cells = (
            f"{statistics.median(t):.2f} ({min(t):.2f} to {max(t):.2f})" for t in (theirs, ours)
        )
        ratio = statistics.median(theirs) / statistics.median(ours)
        print(f"{case:8}{''.join(cell.ljust(24) for cell in cells)}{ratio:.1f}x")


if __name__ == "__main__":
    main()
