"""Launch two agents on loopback, break a worker, and time each start to its first collective.

A time ends when the last rank's collective returns.
"""

import argparse
import contextlib
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
HOSTS, DEVICES = 2, 4
SHAPE = [f"--nnodes={HOSTS}", f"--nproc-per-node={DEVICES}", "--max-restarts=3"]
PATIENCE = 120
# torch asks DNS for the name behind each TCPStore connection. That is not what we are timing.
QUIET = {"CUDA_VISIBLE_DEVICES": "", "RES_OPTIONS": "attempts:0", "TPU_SKIP_MDS_QUERY": "1"}


@contextlib.contextmanager
def process_tree(command, variables, **streams):
    environment = os.environ | QUIET | variables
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
def meshrun(scratch, *flags):
    """Its coordinator is a service, so it is up before the clock starts. It stores to SQLite."""
    token = {"MESHCOORD_TOKEN": secrets.token_hex()}
    serve = [BIN / "coordinator", "serve", "--listen=127.0.0.1:0", f"--store=sqlite:{scratch}/db"]
    with process_tree(serve, token, stderr=subprocess.PIPE) as coordinator:
        found = (re.search(r"listening on (\S+),", line) for line in coordinator.stderr)
        address = next(filter(None, found))[1]
        yield [BIN / "meshrun", f"--coordinator={address}", *SHAPE, *flags], token


def await_generation(log, generation, world):
    """When its last rank finished the first collective, and each rank's pid."""
    deadline = time.monotonic() + PATIENCE
    while len(lines := log.read_text().splitlines()[generation * world :]) < world:
        if time.monotonic() > deadline:
            output = log.with_name("output").read_text()[-3000:]
            sys.exit(f"{output}\ngeneration {generation} did not start within {PATIENCE} s")
        time.sleep(0.05)
    rows = [line.split() for line in lines[:world]]
    return max(float(row[0]) for row in rows), {int(rank): int(pid) for _, rank, pid in rows}


def trial(launcher, script, world, faults):
    """Seconds from the launch, and from each fault: a signal to the last rank."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command, variables = stack.enter_context(launcher(scratch))
        (log := scratch / "log").touch()
        output = stack.enter_context((scratch / "output").open("w"))

        launched = time.monotonic()
        for _ in range(HOSTS):
            agent = process_tree([*command, script, log], variables, stdout=output, stderr=output)
            stack.enter_context(agent)
        running, pids = await_generation(log, 0, world)
        times = {"launch": running - launched}

        for generation, (fault, signum) in enumerate(faults.items(), start=1):
            time.sleep(1)
            struck = time.monotonic()
            os.kill(pids[world - 1], signum)
            running, pids = await_generation(log, generation, world)
            times[fault] = running - struck
        return times


def compare(launchers, script, world, faults):
    """Run the peer and then ours, again and again, and print the medians."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs

    results = {name: [] for name in launchers}
    for run in range(1, runs + 1):
        for name, launcher in launchers.items():
            results[name].append(
                times := trial(launcher, Path(__file__).with_name(script), world, faults)
            )
            taken = ", ".join(f"{case} {seconds:.2f} s" for case, seconds in times.items())
            print(f"run {run}, {name}: {taken}", file=sys.stderr)

    print(f"\n{script}: seconds to the first collective, {HOSTS} hosts x {DEVICES} devices")
    print(f"Median (lowest to highest) of {runs} runs on {os.cpu_count()} cores\n")
    print(f"{'':12}{''.join(name.ljust(24) for name in launchers)}ratio")
    for case in ("launch", *faults):
        theirs, ours = ([times[case] for times in trials] for trials in results.values())
        cells = (
            f"{statistics.median(t):.2f} ({min(t):.2f} to {max(t):.2f})" for t in (theirs, ours)
        )
        ratio = statistics.median(theirs) / statistics.median(ours)
        print(f"{case:12}{''.join(cell.ljust(24) for cell in cells)}{ratio:.1f}x")
