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


def can_run(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


needs_mounts = pytest.mark.skipif(
    not can_run("unshare", "--mount", "true"), reason="needs a mount namespace"
)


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
    assert "not using a standby" in agent.err or "libraries again" in agent.err


def test_a_standby_that_is_still_importing_is_used_from_where_it_is(lab):
    for number in range(1000):
        lab.library(f"part_{number}", "import library; library.is_ahead() and sum(range(10**7))")
    library = """
        def is_ahead(): return b"standby" in open("/proc/self/cmdline", "rb").read()
        PARTS = [__import__(f"part_{number}") for number in range(1000)]
    """
    agent = lab.meshrun(
        "--max-restarts", 1, write(lab, found="len(library.PARTS)", library=library)
    )
    wait_until(lambda: any(each.cpu_times().user > 0.5 for each in agent.standbys()))
    lab.cue("end-0"), lab.cue("end-1")
    assert last(agent.exits(0)) == (True, 1000)


def test_a_file_that_the_job_keeps_changing_costs_only_one_standby(lab):
    lab.library("earlier", LIBRARY), lab.write("config", "")
    script = write(lab, "import earlier, library", "[earlier.AHEAD, library.VALUE]", CONFIG)

    def change(agent):
        lab.write("config", str(len(agent.facts)))

    facts = restarted(lab, script, restarts=2, meanwhile=change).facts
    assert [told["found"] for told in facts] == [[False, ""], [False, "1"], [True, "2"]]


def test_the_patches_of_a_library_that_the_script_no_longer_imports_are_gone(lab):
    lab.library("patcher", "import os; os.is_patched = True")
    script = write(lab, "import patcher\nimport library", "hasattr(os, 'is_patched')")

    def edit(agent):
        lab.script((lab.folder / script).read_text().replace("import patcher", ""))

    assert [told["found"] for told in restarted(lab, script, meanwhile=edit).facts] == [True, False]


@needs_mounts
def test_where_the_kernel_would_kill_the_whole_container_there_are_no_standbys(lab):
    """The cgroup is a folder in a /sys/fs/cgroup of the job's own."""
    own_cgroup = """
        mount -t tmpfs none /sys/fs/cgroup && echo 1 > /sys/fs/cgroup/memory.oom.group || exit
        exec "$@"
    """
    command = ("meshrun", "--max-restarts", 1, write(lab))
    agent = lab.start("unshare", "--mount", "sh", "-c", own_cgroup, "sh", *command)
    agent.wait_for("starting no standbys: their memory could get the container killed")
    assert agent.standbys() == []
    lab.cue("end-0"), lab.cue("end-1")
    assert last(agent.exits(0)) == (False, None)


def test_where_it_cannot_be_traced_a_standby_runs_nothing(lab):
    """A process has only one tracer, and strace is first."""
    agent = lab.start("strace", "-fo", os.devnull, "meshrun", "--max-restarts", 1, write(lab))
    agent.wait_for("this system won't let us watch it")
    lab.cue("end-0"), lab.cue("end-1")
    assert last(agent.exits(0)) == (False, None)


def test_a_killed_standby_costs_only_time(lab):
    def kill(agent):
        first, _ = standbys = agent.standbys()
        assert Path(f"/proc/{first.pid}/oom_score_adj").read_text() == "1000\n"
        first.kill()
        agent.wait_for("giving up the standbys")
        wait_until(lambda: not any(is_alive(each.pid) for each in standbys))

    assert last(restarted(lab, write(lab), workers=2, meanwhile=kill)) == (False, None)


def keep_a_folder(lab):
    """A script whose known library keeps a temporary folder, as torch 2.9 does."""
    lab.library("torchao", "import tempfile; KEPT = tempfile.TemporaryDirectory('-library')")
    return write(lab, "import library, torchao", "os.path.isdir(torchao.KEPT.name)")


def test_a_standby_whose_temporary_folder_has_been_cleaned_away_is_not_used(lab):
    def clean(agent):
        for folder in Path(lab.environment["TMPDIR"]).glob("*-library"):
            folder.rmdir()

    assert last(restarted(lab, keep_a_folder(lab), meanwhile=clean)) == (False, True)


def test_a_standby_that_is_never_used_leaves_no_temporary_folder(lab):
    agent = lab.meshrun("--coordinator", lab.serve() and lab.address, keep_a_folder(lab))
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
    assert "its imports read WORLD_SIZE, which has changed" in a.err


def test_a_standby_opens_no_device(lab):
    def check(agent):
        [standby] = agent.standbys()
        assert "/dev/full" not in map(os.readlink, Path(f"/proc/{standby.pid}/fd").iterdir())

    agent = restarted(lab, write(lab, library="GPU = open('/dev/full')"), meanwhile=check)
    assert "it opens /dev/full" in agent.err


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
