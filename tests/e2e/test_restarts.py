"""Failures, restarts and endings, across two agents."""

import signal

import pytest

from tests.support.harness import is_alive

pytestmark = pytest.mark.faults

WAITS = """
    import os, cues
    cues.tell(pid=os.getpid(), restarts=int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    cues.wait("finish")
"""


def test_one_budget_covers_every_host_and_all_exit_with_the_causes_code(lab):
    script = lab.script("""
        import os, sys, cues
        rank, restarts = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
        cues.tell(restarts=int(restarts))
        cues.give(f"{rank}-{restarts}")
        if rank != {"0": "0", "1": "1", "2": "0"}[restarts]:
            cues.wait("never")
        cues.wait(f"{1 - int(rank)}-{restarts}")
        sys.exit(7)
    """)
    lab.serve()
    for agent in lab.agents("--max-restarts", 2, script):
        assert [facts["restarts"] for facts in agent.exits(7).facts] == [0, 1, 2]
        assert "generation 1 failed: rank 1 on host b exited with code 7" in agent.err
        assert "error: job job failed: rank 0 on host a exited with code 7" in agent.err


def test_a_host_that_finished_early_waits_and_takes_part_in_a_restart(lab):
    script = lab.script("""
        import os, cues
        cues.tell()
        if os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            cues.wait("fail")
            raise SystemExit(1)
    """)
    lab.serve("--host-timeout", 2)
    a, b = lab.agents("--max-restarts", 1, script)
    a.wait_for("finished; waiting for the other hosts")
    lab.cue("fail")
    assert len(a.exits(0).facts) == len(b.exits(0).facts) == 2


@pytest.mark.parametrize(
    ("fault", "code", "verdict"),
    [
        ("raise ValueError('bad batch')", 1, "raised ValueError: bad batch"),
        ("sys.exit(7)", 7, "exited with code 7"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
    ],
)
def test_the_rank_that_failed_is_blamed_though_its_peers_exit_first(lab, fault, code, verdict):
    script = lab.script(f"""
        import atexit, os, sys, time, meshcoord, torch.distributed as dist

        with meshcoord.init() as session:
            session.barrier()
            if session.rank == 3:
                atexit.register(time.sleep, 1)
                {fault}
            dist.barrier()
    """)
    lab.serve()
    for agent in lab.agents("--nproc-per-node", 2, script):
        assert f"failed: rank 3 on host b {verdict}" in agent.exits(code).err


def test_a_worker_that_ignores_sigterm_does_not_hold_up_a_failure(lab):
    script = lab.script("""
        import os, signal, cues
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            cues.give("deaf")
            cues.wait("never")
        cues.wait("deaf")
        raise SystemExit(5)
    """)
    lab.meshrun("--nproc-per-node", 2, "--shutdown-timeout", 10**6, script).exits(5)


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_host_is_replaced_without_spending_a_restart(lab, signum):
    script = lab.script(WAITS)
    coordinator = lab.serve("--host-timeout", 2)
    a, b = lab.agents(script)
    [first], _ = a.wait_for_facts(1), b.wait_for_facts(1)
    b.signal(signum)
    is_dead = signum == signal.SIGKILL
    coordinator.wait_for("waiting for 1 host to replace b" if is_dead else "are left alone")
    assert is_alive(first["pid"]) != is_dead

    c = lab.agent("c", script)
    a.wait_for("generation 0 failed: host b was lost: no contact for")
    assert not is_alive(first["pid"])
    lab.cue("finish")
    [replacement] = c.exits(0).facts
    assert (replacement["rank"], replacement["restarts"]) == (1, 0)
    a.exits(0)


def test_a_signalled_agent_lets_its_workers_save_and_exits_as_signalled(lab):
    script = lab.script("""
        import signal, sys, cues
        signal.signal(signal.SIGUSR1, lambda *_: print("got USR1"))
        signal.signal(signal.SIGTERM, lambda *_: (print("saving"), cues.wait("saved"), sys.exit(0)))
        print("ready")
        cues.wait("never")
    """)
    lab.serve()
    a, b = lab.agents("--join-timeout", 60, script)
    a.wait_for("ready"), b.wait_for("ready")
    b.signal(signal.SIGUSR1)
    b.wait_for("got USR1")
    b.signal(signal.SIGTERM)
    a.wait_for("saving"), b.wait_for("waiting up to 30 s for the workers")
    lab.cue("saved")
    b.exits(128 + signal.SIGTERM)
    a.wait_for("waiting for 1 host to replace b")


def test_workers_that_end_while_the_coordinator_is_down_are_heard_afterwards(lab):
    coordinator = lab.serve()
    a, b = lab.agents(lab.script(WAITS))
    a.wait_for_facts(1), b.wait_for_facts(1)
    coordinator.signal(signal.SIGKILL)
    lab.cue("finish")
    a.wait_for("The workers have ended"), b.wait_for("The workers have ended")
    lab.serve()
    a.exits(0), b.exits(0)
    assert lab.status()["phase"] == "succeeded"


def test_workers_outlive_a_coordinator_that_has_forgotten_them(lab):
    coordinator = lab.serve("--store", "memory")
    ending = "    os.environ['RANK'] == '1' and cues.wait('never'); raise SystemExit(5)"
    agent = lab.agent("a", "--nproc-per-node", 2, lab.script(WAITS + ending), nnodes=1)
    agent.wait_for_facts(2)
    coordinator.signal(signal.SIGTERM)
    coordinator.exits(0)
    lab.serve("--store", "memory")
    agent.wait_for("no record of this run of job job. The workers go on")
    lab.cue("finish")
    assert len(agent.exits(5).facts) == 2


def test_an_exception_that_was_handled_is_not_the_cause(lab):
    script = lab.script("""
        import sys, traceback
        try:
            1 / 0
        except ZeroDivisionError:
            traceback.print_exc()
        sys.exit("the config is invalid")
    """)
    printed = lab.meshrun("--preload", "json", script).exits(1).err
    assert printed.endswith("exited with code 1: the config is invalid\n")


COLLECTIVES = """
    import os, time, cues, meshcoord, torch, torch.distributed as dist
    with meshcoord.init() as s:
        cues.tell(generation=s.generation, coords=s.coords)
        while s.generation == 0:
            assert not os.path.exists("fail") or s.rank
            dist.all_reduce(torch.ones(1))
            time.sleep(0.02)
"""


def test_a_spare_takes_over_from_a_killed_first_host_without_waiting_for_a_timeout(lab):
    script = lab.script(COLLECTIVES)
    lab.serve("--host-timeout", 10**5)
    a, b = lab.agents(script)
    [before], _ = a.wait_for_facts(1), b.wait_for_facts(1)
    c = lab.agent("c", script)
    c.wait_for("as a spare")
    a.signal(signal.SIGKILL)
    assert c.exits(0).facts == [before | {"generation": 1}]
    assert "host a was lost: its connection closed" in b.exits(0).err


def test_a_silent_host_is_not_taken_for_a_dead_one(lab):
    script = lab.script(COLLECTIVES)
    lab.serve("--host-timeout", 8)
    a, b = lab.agents(script)
    a.wait_for_facts(1), b.wait_for_facts(1)
    b.signal(signal.SIGSTOP)
    lab.cue("fail")
    a.wait_for("host b was lost: no contact for 8 s")
