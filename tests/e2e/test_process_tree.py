"""No process outlives its agent or its generation, unless the job has succeeded."""

import os
import signal

import pytest

from tests.support.harness import is_alive, wait_until

# A child, and a daemon that has left its session and its parent, and ignores SIGTERM.
BREEDS = """
    import os, signal, subprocess, time, cues, library
    child = subprocess.Popen(["sleep", "600"])
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            os.write(writing, b"%d" % os.getpid())
            time.sleep(600)
        os._exit(0)
    cues.tell(pids=[os.getpid(), child.pid, int(os.read(reading, 20))])
    cues.wait(f"end-{os.environ['TORCHELASTIC_RESTART_COUNT']}")
    raise SystemExit(7)
"""


@pytest.fixture(params=["--preload=library", "--no-warm"])
def breed(lab, request):
    lab.library("library", "")

    def breed(*flags, **settings):
        agent = lab.meshrun(request.param, *flags, lab.script(BREEDS), **settings)
        pids = agent.wait_for_facts(1)[0]["pids"]
        assert all(map(is_alive, pids))
        return agent, pids

    return breed


def test_nothing_outlives_a_failed_generation_or_job(lab, breed):
    agent, first = breed("--max-restarts", 1)
    lab.cue("end-0")
    agent.wait_for_facts(2)
    assert not any(map(is_alive, first))
    lab.cue("end-1")
    agent.exits(7)
    assert lab.living() == []


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
@pytest.mark.faults
def test_nothing_outlives_an_agent_whose_process_group_is_signalled(lab, breed, signum):
    agent, pids = breed(start_new_session=True, preexec_fn=lambda: signal.signal(1, signal.SIG_DFL))
    os.killpg(agent.pid, signum)
    agent.exits(-signum if signum == signal.SIGKILL else 128 + signum)
    wait_until(lambda: not lab.living() and not any(map(is_alive, pids)))


def test_nothing_outlives_a_killed_keeper(lab, breed):
    agent, pids = breed("--max-restarts", 1)
    agent.descendant("meshcoord keeper").kill()
    agent.wait_for_facts(2)
    assert not any(map(is_alive, pids))
    assert "the keeper process died" in agent.err


def test_a_template_that_is_still_importing_dies_with_its_agent(lab):
    lab.library("slow", "import os, time; os.mkdir('importing'); time.sleep(600)")
    agent = lab.meshrun("--preload", "slow", lab.script("import slow"))
    wait_until((lab.folder / "importing").exists)
    agent.signal(signal.SIGKILL)
    wait_until(lambda: not lab.living())


def test_the_script_behind_a_wrapper_gets_the_signal_and_its_time(lab):
    lab.script("""
        import signal, sys, cues
        signal.signal(signal.SIGTERM, lambda *_: (cues.wait("go"), print("saved"), sys.exit()))
        print("ready")
        cues.wait("never")
    """)
    agent = lab.meshrun("--no-python", "sh", "-c", "python -u train.py; true")
    agent.wait_for("ready")
    agent.signal(signal.SIGTERM)
    agent.wait_for("waiting up to")
    lab.cue("go")
    assert "saved" in agent.exits(143).out
