"""A rank's output from anywhere, earlier failures and runs, and jobs that have no `serve`."""

import json
import re
import signal
from pathlib import Path

import pytest

pytestmark = pytest.mark.frameworks(False)

FAILS_TWICE = """
    import os, sys, cues
    rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print(f"rank {rank} begins {restarts}")
    cues.wait(f"go{restarts}")
    print(*(f"rank {rank} line {n}" for n in range(100)), sep="\\n", file=sys.stderr)
    assert (rank, restarts) not in ((3, 0), (1, 1)), f"bad batch {restarts}"
    cues.wait("go2")
    print(f"rank {rank} ends")
"""


@pytest.mark.faults
def test_a_log_is_followed_through_restarts_and_the_causes_outlive_job_and_coordinator(lab):
    coordinator = lab.serve()
    watching = lab.ask("status", "job", "--watch")
    watching.wait_for("waiting for job job")
    flags = ("--nproc-per-node", 2, "--max-restarts", 2, "--log-dir", "logs", "--tee", 2)
    agents = lab.agents(*flags, lab.script(FAILS_TWICE))
    lab.status()
    following, waiting = lab.ask("logs", "job", "--rank", 3, "--follow"), lab.ask("wait", "job")
    for generation in range(3):
        following.wait_for(f"rank 3 begins {generation}")
        if generation == 2:
            earlier = lab.ask("logs", "job", "--rank", 2, "--generation", 0).exits(0)
            assert earlier.out.startswith("rank 2 begins 0\n")
            lab.ask("logs", "job", "--rank", 4).is_refused("from 0 to 3")
            coordinator.signal(signal.SIGKILL), coordinator.exits(-9)
            coordinator = lab.serve()
            lab.status(until=lambda s: all(host["state"] == "active" for host in s["hosts"]))
        lab.cue(f"go{generation}")
    assert re.findall("begins .|bad batch .$|ends", following.exits(0).out, re.M) == [
        *("begins 0", "bad batch 0", "begins 1", "begins 2", "ends")
    ]
    assert set(re.findall(r"rank (\d)", following.out)) == {"3"}
    assert "succeeded" in waiting.exits(0).out
    assert "succeeded" in watching.exits(0).out

    file = re.search(r"full log +(\S+) on host b", agents[0].exits(0).err)[1]
    assert "bad batch 0" in Path(file).read_text()
    agents[1].exits(0), coordinator.signal(signal.SIGTERM), coordinator.exits(0)
    lab.serve()
    for generation, rank in ((0, 3), (1, 1)):
        why = json.loads(lab.ask("why", "job", "--generation", generation, "--json").exits(0).out)
        assert (why["cause"]["rank"], why["generation"]) == (rank, generation)
        tail = lab.ask("logs", "job", "--generation", generation).exits(0).out
        assert tail.count(f"rank {rank} line") == 100
    lab.ask("why", "job", "--generation", 2).is_refused("ended with no failure")
    lab.ask("logs", "job", "--rank", 0).is_refused("the job has ended")


def test_a_long_log_is_cut_and_cannot_drive_the_terminal(lab):
    script = lab.script(r"""
        import cues
        print("é" * 10**6), print("\x1b[31mred\x1b]0;title\x07 end"), cues.wait("never")
    """)
    lab.serve()
    lab.agent("a", script, nnodes=1).wait_for(" end")
    shown = lab.ask("logs", "job").exits(0)
    assert shown.out.endswith("éé\nred ]0;title  end\n")
    assert 2**17 < len(shown.raw) < 2**18 + 9
    assert "\ufffd" not in shown.out[1:]
    assert "1.7 MiB are no longer kept" in shown.err


@pytest.mark.faults
def test_an_earlier_run_is_reached_by_its_id_and_wait_gives_each_ones_code(lab):
    lab.serve()
    for code in (5, 0):
        lab.agent("a", lab.script(f"print('run', {code}); exit({code})"), nnodes=1).exits(code)
        lab.ask("wait", "job").exits(code)
    earlier = lab.ask("status", "job").exits(0).wait_for(r"earlier runs +(\w+)")
    assert "exited with code 5" in lab.ask("why", earlier).exits(0).out
    assert lab.ask("logs", earlier).exits(0).out == "run 5\n"
    lab.ask("wait", earlier).exits(5)


def test_restart_now_does_not_wait_for_the_workers(lab):
    script = lab.script("""
        import signal, cues
        signal.signal(signal.SIGTERM, signal.SIG_IGN), cues.tell(), cues.wait("never")
    """)
    lab.serve()
    agent = lab.agent("a", "--shutdown-timeout", 600, script, nnodes=1)
    agent.wait_for_facts(1)
    lab.ask("restart", "job", "--now").exits(0)
    agent.wait_for_facts(2)
    assert (lab.status()["restarts"], lab.status()["cause"]) == (0, None)


def test_a_job_with_no_serve_answers_its_own_user_with_no_set_up(lab, tmp_path):
    script = lab.script("import cues; print('hello'); cues.wait('go'); print('bye'); exit(4)")
    agent = lab.meshrun("--job", "solo", script)
    agent.wait_for("hello")
    assert "solo" in lab.coordinator("status").exits(0).out
    assert "train.py" in lab.coordinator("stacks", "solo").exits(0).out
    elsewhere = {"HOME": str(tmp_path), "MESHCOORD_INSECURE": "1"}
    assert "solo" not in lab.ask("status", env=elsewhere).exits(1).out

    twin = lab.meshrun("--job", "solo", script)
    twin.wait_for("hello")
    lab.coordinator("stop", "solo").is_refused("2 jobs here are named solo")
    twin.signal(signal.SIGINT), twin.exits(130)

    following, watching = (
        lab.coordinator(c, "solo", f) for c, f in (("logs", "-f"), ("status", "--watch"))
    )
    following.wait_for("hello"), watching.wait_for("running")
    lab.cue("go")
    assert following.exits(0).out == "hello\nbye\n"
    assert "failed" in watching.exits(0).out
    agent.exits(4)
