"""When a standby is used, thrown away or ended."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.e2e.warm_start.restarting import LIBRARY, last, restarted, write
from tests.support.harness import LONG_LAST_CALL, is_alive, wait_until

pytestmark = pytest.mark.faults
CONFIG = "VALUE = open('config').read() if os.path.exists('config') else 'none'"
STALE = {
    "an upgrade": lambda lab: lab.library("library", f"{LIBRARY}VALUE = 'new'"),
    "a changed file": lambda lab: lab.write("config", "new"),
    "a new file": lambda lab: lab.write("config", "new"),
    "a removed file": lambda lab: (lab.folder / "flag").unlink(),
    "a longer listing": lambda lab: lab.write("plugins/second", ""),
    "a namesake": lambda lab: lab.write("library.py", f"{LIBRARY}VALUE = 'new'"),
    "an edited setting": lambda lab: lab.script(
        (lab.folder / "train.py").read_text().replace("pass", "os.environ['VALUE'] = 'new'")
    ),
}


@pytest.mark.parametrize("change", STALE)
@pytest.mark.frameworks(False)
def test_a_standby_is_thrown_away_when_what_it_read_has_changed(lab, change):
    if change == "a changed file":
        lab.write("config", "old")
    lab.write("flag", ""), lab.write("plugins/first", "")
    library = f"""
        {CONFIG}
        is_usual = os.path.exists("flag") and len(os.listdir("plugins")) == 1
        VALUE = os.environ.get("VALUE", VALUE) if is_usual else "new"
    """
    script = write(lab, "pass\nimport library", "library.VALUE", library)
    agent = restarted(lab, script, meanwhile=lambda agent: STALE[change](lab))
    assert last(agent) == (False, "new")
    assert "meshrun: not using " in agent.err


def test_a_standby_that_is_still_importing_finishes_and_is_used(lab):
    slow = "if AHEAD:\n open('importing', 'w')\n while 'go' not in os.listdir(): time.sleep(0.01)"
    agent = lab.meshrun("--max-restarts", 1, write(lab, library=slow))
    wait_until((lab.folder / "importing").exists)
    lab.cue("end-0")
    agent.wait_for("generation 0 failed")
    lab.cue("go"), lab.cue("end-1")
    assert last(agent.exits(0)) == (True, None)


def test_a_killed_standby_costs_only_time(lab):
    def kill(agent):
        first, _ = standbys = agent.standbys()
        assert Path(f"/proc/{first.pid}/oom_score_adj").read_text() == "1000\n"
        first.kill()
        agent.wait_for("giving up the standbys")
        wait_until(lambda: not any(is_alive(each.pid) for each in standbys))

    assert last(restarted(lab, write(lab), workers=2, meanwhile=kill)) == (False, None)


def test_a_standby_that_is_never_used_leaves_no_temporary_folder(lab):
    script = write(lab, library="import tempfile; KEPT = tempfile.TemporaryDirectory('-library')")
    agent = lab.meshrun("--coordinator", lab.serve() and lab.address, script)
    agent.wait_for_standbys(1)
    temporary = Path(lab.environment["TMPDIR"])
    assert len(list(temporary.glob("*-library"))) == 2
    lab.cue("end-0")
    agent.exits(0)
    assert list(temporary.glob("*-library")) == []


def test_no_standby_outlives_a_killed_agent(lab):
    agent = lab.meshrun("--max-restarts", 1, write(lab))
    [standby] = agent.wait_for_standbys(1)
    agent.signal(signal.SIGKILL)
    wait_until(lambda: not is_alive(standby.pid) and not lab.living())


def test_a_standby_that_read_the_world_size_is_not_used_after_a_resize(lab):
    script = write(lab, found="library.SIZE", library="SIZE = os.environ['WORLD_SIZE']")
    lab.serve()
    a, b = lab.agents("--max-restarts", 1, LONG_LAST_CALL, script, nnodes="1:2")
    a.wait_for_standbys(1)
    assert last(a) == (False, "2")
    b.signal(signal.SIGKILL)
    a.wait_for_facts(2)
    assert last(a) == (False, "1")
    assert "library read WORLD_SIZE, which has changed" in a.err


def can_run(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


@pytest.mark.skipif(not can_run("unshare", "--mount", "true"), reason="needs a mount namespace")
def test_a_standby_is_ended_as_soon_as_an_import_opens_an_accelerator(lab):
    """The accelerator is a file in a /dev of the job's own."""
    library = "GPU = open('/dev/nvidia0')\nif AHEAD: time.sleep(30); open('context', 'w')"
    lab.library("other", LIBRARY)
    script = write(lab, "import library, other", "other.AHEAD", library)
    own_dev = """
        mkdir dev && mount --rbind /dev dev && mount -t tmpfs none /dev || exit
        ln -s "$PWD"/dev/null "$PWD"/dev/urandom "$PWD"/dev/shm /dev && touch /dev/nvidia0
        exec "$@"
    """
    command = ("meshrun", "--device", "cpu", "--max-restarts", 1, script)
    agent = lab.start("unshare", "--mount", "sh", "-c", own_dev, "sh", *command)
    agent.wait_for("not importing library ahead of a restart: it opened /dev/nvidia0")
    [standby] = agent.wait_for_standbys(1)
    assert "/dev/nvidia0" not in [file.path for file in standby.open_files()]
    lab.cue("end-0"), lab.cue("end-1")
    assert last(agent.exits(0)) == (False, True)
    assert not (lab.folder / "context").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test is already an ordinary user's")
def test_a_user_with_no_privileges_gets_a_worker_like_any_other(lab):
    found = "[open('/proc/self/oom_score_adj').read(), os.nice(0), os.sched_getscheduler(0)]"
    no_privileges = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    agent = lab.start(*no_privileges, "meshrun", "--max-restarts", 1, write(lab, found=found))
    [standby] = agent.wait_for_standbys(1)
    assert "CapEff:\t0000000000000000" in Path(f"/proc/{standby.pid}/status").read_text()
    lab.cue("end-0"), lab.cue("end-1")
    first, second = agent.exits(0).facts
    assert (second["ahead"], second["found"]) == (True, first["found"])


@pytest.mark.parametrize("pause", [0.02, 0], ids=["slowly", "at once"])
def test_a_job_that_needs_the_standbys_memory_gets_it(lab, cgroup, pause):
    body = f"""
        import time, library
        if generation == 0:
            cues.wait("grow")
            more = [time.sleep({pause}) or b"x" * 2**23 for _ in range(128)]
    """
    script = write(lab, body, library="BALLAST = b'x' * 500 * 2**20")
    agent = lab.meshrun(
        "--max-restarts", 1, script, preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0")
    )
    agent.wait_for_standbys(1)
    lab.cue("grow")
    agent.wait_for_facts(1)
    agent.wait_for("giving up the standbys" + (".*the cgroup has" if pause else ""))
    lab.cue("end-0"), lab.cue("end-1")
    assert [told["generation"] for told in agent.exits(0).facts] == [0, 1]
    assert "exited with code 1" in agent.err
