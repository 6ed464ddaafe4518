"""Launches that loop, and launches that share a name."""

import signal

import pytest

pytestmark = pytest.mark.faults

DECIDES = """
    import sys, cues, meshcoord
    s = meshcoord.init(groups=False)
    cues.tell(out_dir=s.decide("out_dir", lambda: sys.argv[1]))
    cues.wait(f"finish {sys.argv[1]}")
"""


def test_a_script_that_keeps_getting_sigterm_fails_in_the_end(lab):
    script = lab.script("""
        import os, signal, time, meshcoord
        with meshcoord.init(groups=False) as s:
            s.step(1)
            os.kill(os.getpid(), signal.SIGTERM)
            while not s.should_stop:
                time.sleep(0.01), s.step(1)
    """)
    agent = lab.meshrun("--no-warm", script).exits(1)
    assert "5 generations in a row that ended with no progress" in agent.err
    assert agent.err.count(": mesh dp=1") == 6


def test_failures_in_a_row_back_off_and_status_says_so(lab):
    coordinator = lab.serve()
    flags = ("--no-warm", "--max-restarts", 2, "--restart-backoff", 600, "--restart-window", 60)
    agent = lab.agent("a", *flags, lab.script("raise SystemExit(7)"), nnodes=1)
    agent.wait_for("waiting 600 s before generation 2, after 2 failures with no progress")
    # A new coordinator keeps to the pause.
    coordinator.signal(signal.SIGTERM), coordinator.exits(0), lab.serve()
    agent.wait_for("the coordinator is back")
    assert lab.status()["advice"] == "`coordinator restart job` starts it now."
    assert "--max-restarts allows 2 in" in lab.ask("status", "job").exits(0).out
    lab.ask("restart", "job").exits(0)
    assert "after 2 restarts in 60 s" in agent.exits(7).err


def test_a_second_launch_with_other_arguments_and_no_name_is_refused(lab):
    lab.serve()
    launch = ("--coordinator", lab.address, "--no-warm", lab.script(DECIDES))
    lab.meshrun(*launch, "first").wait_for_facts(1)
    lab.meshrun(*launch, "second").is_refused("other arguments", "--job")


def test_a_launch_after_a_success_that_the_coordinator_missed_is_a_new_run(lab):
    coordinator = lab.serve()
    flags = ("--no-warm", "--join-timeout", 6, lab.script(DECIDES))
    first = lab.agent("a", *flags, "first", nnodes=1)
    first.wait_for_facts(1)
    coordinator.signal(signal.SIGKILL)
    lab.cue("finish first"), lab.cue("finish second")
    first.exits(0)
    lab.serve("--host-timeout", 2)
    assert lab.agent("a", *flags, "second", nnodes=1).exits(0).facts[0]["out_dir"] == "second"


def test_a_late_host_does_not_run_a_finished_elastic_job_again(lab):
    lab.serve()
    flags = ("--no-warm", "--rdzv-conf", "last_call_timeout=1", lab.script("print('ran')"))
    lab.agent("a", *flags, nnodes="1:2").exits(0)
    assert not lab.agent("b", *flags, nnodes="1:2").is_refused("came too late").out
    assert "ran" in lab.agent("a", *flags, nnodes="1:2").exits(0).out
