"""Slow programs whose waits look like a cycle. Each is reported, and none is ended."""

import textwrap

import pytest

from tests.e2e.stalls.conftest import AS_NCCL, stuck

pytestmark = pytest.mark.faults

# Rank 0 waits for a message that a thread of rank 1's sends late, and rank 1 waits for rank 0.
LATE_MESSAGE = """
    def send():
        dist.send(one, 0)
    if RANK == 1:
        {}
    RANK == 0 and dist.recv(one, 1)
    dist.barrier()
"""
THREADS = {
    "thread": "threading.Thread(target=lambda: (load_batch(), send())).start()",
    "installed": "import installed; installed.later(send)",
    "bare-thread": "__import__('_thread').start_new_thread(lambda: (load_batch(), send()), ())",
    # A thread of C's wakes one of Python's.
    "compiled": """
        import ctypes, subprocess
        subprocess.run(["cc", "-shared", "-fPIC", "-o", "later.so", "later.c"], check=True)
        wake = ctypes.CFUNCTYPE(None)((event := threading.Event()).set)
        ctypes.CDLL("./later.so").later(wake)
        threading.Thread(target=lambda: (event.wait(), send())).start()
    """,
    "future": """
        import concurrent.futures, subprocess
        command = ["sh", "-c", "until [ -e go ]; do sleep 0.1; done"]
        work = concurrent.futures.ThreadPoolExecutor().submit(subprocess.run, command)
        work.add_done_callback(lambda _: send())
    """,
    "pool": """
        import concurrent.futures
        work = (pool := concurrent.futures.ProcessPoolExecutor(1)).submit(time.sleep, 1)
        work.add_done_callback(lambda _: (load_batch(), send()))
    """,
}
INSTALLED = """
import os, threading, time
def later(call):
    def work():
        while not os.path.exists("go"): time.sleep(0.05)
        call()
    threading.Thread(target=work).start()
"""
LATER_IN_C = """
#include <pthread.h>
#include <unistd.h>
static void *work(void *call) {
    while (access("go", F_OK)) usleep(50000);
    ((void (*)(void))call)();
    return 0;
}
void later(void *call) { pthread_t thread; pthread_create(&thread, 0, work, call); }
"""
# Rank 0 asks whether rank 1 has anything to say, and goes on if not.
OWN_TIMEOUT = """
    impatient = dist.new_group(timeout=datetime.timedelta(seconds=20))
    try:
        RANK == 0 and dist.recv(one, 1, impatient)
    except RuntimeError:
        pass
    dist.barrier()
"""
# Rank 0 has issued a collective that rank 1 joins only after the barrier. It is slow before that.
EARLY_COLLECTIVE = """
    other = dist.new_group()
    if RANK == 0:
        work = dist.all_reduce(one.clone(), group=other, async_op=True)
        {}
    dist.barrier()
    work.wait() if RANK == 0 else dist.all_reduce(one, group=other)
"""
MAIN_THREADS = {
    "timeout": """
        while not os.path.exists("go"):
            try:
                work.wait(datetime.timedelta(seconds=40))
            except RuntimeError:
                pass
    """,
    "in-torch": """
        import subprocess
        command = "until [ -e go ]; do sleep 0.1; done; echo > pipe"
        os.mkfifo("pipe"), subprocess.Popen(["sh", "-c", command])
        # As a library of torch's would wait, in a file under torch/distributed.
        exec(compile("open('pipe').read()", dist.__file__, "exec"))
    """,
    "torch-future": """
        future = torch.futures.Future()
        threading.Thread(target=lambda: (load_batch(), future.set_result(0))).start()
        future.wait()
    """,
}
UNDER_NCCL = {
    "overlap": EARLY_COLLECTIVE.format('int(fake_nccl.computation(until="go"))'),
    # Only its device waits. Its CPU computes, and goes on to the barrier.
    "device": """
        other = dist.new_group()
        if RANK == 0:
            result = fake_nccl.all_reduce(other)
            int(fake_nccl.computation(until="go"))
        dist.barrier()
        int(result) if RANK == 0 else dist.all_reduce(one, group=other)
    """,
}


def filled(form, lines):
    return form.format(textwrap.indent(textwrap.dedent(lines), " " * 8).strip())


def test_a_rank_that_can_still_move_is_in_no_deadlock(lab, launch):
    lab.write("site-packages/installed.py", INSTALLED)
    lab.write("later.c", LATER_IN_C)
    lab.environment["PYTHONPATH"] += f":{lab.folder}/site-packages"
    bodies = {job: filled(LATE_MESSAGE, lines) for job, lines in THREADS.items()}
    bodies |= {job: filled(EARLY_COLLECTIVE, lines) for job, lines in MAIN_THREADS.items()}
    agents = [launch(job, body) for job, body in bodies.items()]
    agents += [launch(job, body, init=AS_NCCL) for job, body in UNDER_NCCL.items()]
    agents.append(launch("own-timeout", OWN_TIMEOUT))
    # It makes a world with a process of its own, which comes late.
    init = """
RANK and exit()
if is_child := not os.fork():
    load_batch()
dist.init_process_group("gloo", f"file://{os.getcwd()}/own", world_size=2, rank=int(is_child))
"""
    agents.append(launch("own-world", "dist.barrier()", ranks=3, init=init))
    assert all(stuck(lab, job) for job in (*bodies, *UNDER_NCCL, "own-world"))
    lab.cue("go")
    for agent in agents:
        agent.exits(0)


def test_a_long_transfer_is_no_deadlock(lab, network):
    """Until it has ended, a recv from any rank doesn't show whose send it has met."""
    a, b = network.machine(), network.machine()
    a.throttle(b.address, "8mbit")
    script = lab.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        data = torch.ones(4_000_000)
        torch.optim.SGD([data]).step()
        dist.recv(data) if dist.get_rank() else dist.send(data, 1)
        dist.barrier()
    """)
    flags = ("--nnodes", 2, "--master-addr", a.address, "--master-port", 29500)
    flags += ("--hang-timeout", "auto")
    agents = [
        lab.meshrun(*flags, "--node-rank", rank, script, inside=machine)
        for rank, machine in enumerate((a, b))
    ]
    for agent in agents:
        agent.exits(0)
