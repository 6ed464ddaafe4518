"""Workers that can't be killed, processes that are meant to stay, and readers that stall."""

import contextlib
import fcntl
import os
import signal

import pytest

from tests.support.harness import is_alive, make_unkillable, wait_until

pytestmark = pytest.mark.faults


def test_a_host_whose_worker_cannot_be_killed_gives_way_to_a_spare(lab):
    script = lab.script("""
        import ctypes, os, cues
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # Anyone may trace us.
        cues.tell(pid=os.getpid())
        cues.wait("fail" if os.environ["RANK"] == "0" else "finish")
        raise SystemExit(not os.path.exists("finish"))
    """)
    lab.serve()
    a, b = lab.agents("--no-warm", script)
    [worker] = b.wait_for_facts(1)
    (spare := lab.agent("c", "--no-warm", script)).wait_for("as a spare")
    make_unkillable(lab, worker["pid"])
    lab.cue("fail")
    b.wait_for("still waiting for killed workers")
    lab.cue("finish")
    assert spare.exits(0).facts[0]["rank"] == 1
    assert "host b was lost: its workers are still there 25 s after SIGKILL" in a.exits(0).err
    b.exits(0)


UPLOADS = """
    import os, subprocess, sys, cues
    upload = "import cues; cues.wait('go'); print('uploaded', flush=True); cues.give('uploaded')"
    cues.tell(pid=subprocess.Popen([sys.executable, "-c", upload], start_new_session=True).pid)
    sys.exit(int(sys.argv[1]))
"""


def test_what_a_successful_script_leaves_running_goes_on_and_keeps_its_output(lab):
    agent = lab.meshrun("--no-warm", lab.script(UPLOADS), 0).exits(0)
    assert f"(pid {agent.facts[0]['pid']})" in agent.err.partition("has left running")[2]
    lab.cue("go")
    wait_until(lambda: "uploaded" in agent.out)
    wait_until(lambda: not lab.living())


def test_a_failed_script_leaves_nothing_running(lab):
    agent = lab.meshrun("--no-warm", lab.script(UPLOADS), 7).exits(7)
    assert not is_alive(agent.facts[0]["pid"])


@contextlib.contextmanager
def full_pipe():
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)))
    try:
        yield writer
    finally:
        os.close(reader), os.close(writer)


def test_a_coordinator_whose_log_nobody_reads_runs_jobs_and_can_be_stopped(lab):
    with full_pipe() as pipe:
        flags = ("--listen", lab.address, "--store", "memory")
        coordinator = lab.coordinator("serve", *flags, stderr=pipe)
        lab.agent("a", "--no-warm", lab.script(""), nnodes=1).exits(0)
        coordinator.signal(signal.SIGTERM)
        coordinator.exits(0)


def test_an_agent_whose_output_nobody_reads_lets_its_worker_save_on_sigterm(lab):
    script = lab.script("""
        import cues, meshcoord
        with meshcoord.init(groups=False) as s:
            s.step(), cues.give("ready")
            while not s.should_stop:
                print("x" * 10**6), s.step()
            cues.give("saved")
    """)
    with full_pipe() as pipe:
        agent = lab.meshrun("--no-warm", script, stdout=pipe)
        wait_until((lab.folder / "ready").exists)
        agent.signal(signal.SIGTERM)
        agent.exits(143)
    assert (lab.folder / "saved").exists()


def test_an_agent_whose_stderr_nobody_reads_leaves_on_sigterm(lab):
    with full_pipe() as pipe:
        script = lab.script("import cues; cues.give('ready'); cues.wait('never')")
        agent = lab.meshrun("--no-warm", script, stderr=pipe)
        wait_until((lab.folder / "ready").exists)
        agent.signal(signal.SIGTERM)
        agent.exits(143)


def test_logs_that_cannot_be_written_are_mentioned_once(lab):
    script = lab.script("for _ in range(100): print('x' * 1000)")
    meshrun = f"ulimit -f 64; exec meshrun --no-warm --log-dir logs --redirects 3 {script}"
    agent = lab.start("sh", "-c", meshrun).exits(0)
    assert agent.err.count("can't write logs in") == 1
