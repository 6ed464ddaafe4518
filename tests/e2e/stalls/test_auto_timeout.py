"""--hang-timeout auto ends a rank that does nothing, and none that is slow at its work."""

import contextlib
import re
import time

import pytest

import meshcoord
from tests.e2e.stalls.test_sound_programs import filled
from tests.support.harness import wait_until

pytestmark = pytest.mark.faults

AUTO = ("--hang-timeout", "auto")
# Rank 1 is away for 15 s, which is three times the limit.
TRAINING = """
    import socket, subprocess
    optimizer = torch.optim.SGD([one])
    def lasting(work, pause=0.2):
        end = time.monotonic() + 15
        while time.monotonic() < end:
            work(), time.sleep(pause)
    optimizer.step(), dist.barrier(), optimizer.step()
    if RANK == 1:
        {}
    dist.barrier()
"""
AT_WORK = {
    "computes": "lasting(lambda: sum(range(3 * 10**6)))",
    "saves": "lasting(lambda: torch.save(torch.ones(10**4), 'checkpoint'))",
    "child": "subprocess.run(['sh', '-c', 'for i in $(seq 60); do head -c 99999 /dev/zero; sleep 0.25; done >out'])",  # noqa: E501
    "downloads-in-a-fork": """
        server = socket.create_server(("127.0.0.1", 0))
        sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
        if not os.fork():
            lasting(lambda: (sender.send(bytes(2000)), receiver.recv(2000)))
            os._exit(0)
        sender.close(), receiver.close(), os.wait()
    """,
    "orphan": "subprocess.run('for i in $(seq 60); do head -c 99999 /dev/zero >o; sleep 0.25; done &', shell=True, capture_output=True)",  # noqa: E501
    # For 8 s on a connection that is half closed, and then on ones that seldom last until a look.
    "asks": """
        server = socket.create_server(("127.0.0.1", 0))
        if not os.fork():
            os.setsid()
            if not os.fork():
                for parts in [80] + [1] * 16:
                    with server.accept()[0] as peer:
                        for _ in range(parts):
                            time.sleep(0.1), peer.send(bytes(2000))
            os._exit(0)
        for _ in range(17):
            with socket.create_connection(server.getsockname()) as ours:
                ours.shutdown(socket.SHUT_WR), ours.makefile("rb").read()
            time.sleep(0.5)
    """,
    # For 8 s on a Unix socket, and then on a new connection for each message.
    "is-served": """
        server, (ours, theirs) = socket.create_server(("127.0.0.1", 0)), socket.socketpair()
        if not os.fork():
            os.setsid()
            if not os.fork():  # So that it is none of the worker's own.
                for turn in range(80):
                    peer = theirs if turn < 40 else server.accept()[0]
                    time.sleep(0.2), peer.send(b"x")
            os._exit(0)
        for turn in range(80):
            (ours if turn < 40 else socket.create_connection(server.getsockname())).recv(1)
    """,
}


def test_a_rank_that_is_at_work_is_left_alone(launch):
    agents = [launch(job, filled(TRAINING, work), *AUTO) for job, work in AT_WORK.items()]
    for agent in agents:
        agent.exits(0)


def test_a_sleeping_rank_is_ended_and_gets_twice_as_long_the_next_time(launch):
    script = filled(TRAINING, "load_batch()")
    said = launch("sleeps", script, *AUTO, "--max-restarts", 1, "--restart-backoff", 0).exits(1).err
    limits = re.findall(r"rank 1 .*no progress for (\d+) s, and no work that we can see", said)
    first, second = map(int, dict.fromkeys(limits))
    assert second == 2 * first


def test_answering_for_its_stack_is_no_work_of_a_ranks(lab):
    script = lab.script("""
        import time, torch, torch.distributed as dist, meshcoord
        session = meshcoord.init()
        for _ in range(2000):  # So that a dump of the flight recorder is long work.
            dist.all_reduce(torch.ones(1))
        session.step(1), print("asleep", flush=True), time.sleep(600)
    """)
    lab.serve()
    agent = lab.agent("a", *AUTO, script, nnodes=1)
    agent.wait_for("asleep")

    def is_ended_despite_asking():
        with contextlib.suppress(meshcoord.Error), lab.client() as client:
            for _ in range(4):
                client.stacks("job")
        time.sleep(1.5)  # A worker's monitor counts only the time in which nobody asks.
        return "no work that we can see" in agent.err

    wait_until(is_ended_despite_asking, "the end", agent.__str__)


@pytest.mark.frameworks(False)
def test_a_lone_rank_that_owes_a_step_is_ended(lab):
    script = lab.script("""
        import time, meshcoord
        meshcoord.init(groups=False).step(1), time.sleep(600)
    """)
    assert "no progress for 5 s" in lab.meshrun(*AUTO, script).exits(1).err
