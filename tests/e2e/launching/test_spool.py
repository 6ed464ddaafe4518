"""Whatever happens to the folder that has a host's output under `--hosts`, the outcome is true."""

import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.support.harness import kill_all, title_of, wait_until
from tests.support.network import why_unavailable

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]

WAITS = "import cues; cues.tell(), cues.wait('go'), print('done')"


@pytest.fixture
def launch(lab):
    lab.write("ssh", '#!/bin/sh\neval "exec $2"\n', executable=True)
    return partial(lab.meshrun, "--hosts", "a,b", "--ssh", "./ssh")


def spools(lab):
    return list(Path(lab.environment["TMPDIR"]).glob("meshrun-launch-*"))


def drop_connections(launcher):
    launcher.signal(signal.SIGSTOP)
    for ssh in psutil.Process(launcher.pid).children():
        ssh.kill()


@pytest.mark.parametrize("when", ["from the start", "later"])
def test_a_full_disk(lab, launch, when):
    if why := why_unavailable():
        pytest.skip(why)
    fill = 'cat /dev/zero > "$TMPDIR/filler"'
    start = (
        f'mount -t tmpfs -o size=1m none "$TMPDIR"; {fill if when != "later" else ":"}; exec "$@"'
    )
    inside = type("Machine", (), {"prefix": ("unshare", "--mount", "sh", "-c", start, "sh")})
    launcher = launch(lab.script(WAITS), inside=inside)
    if when == "later":
        launcher.wait_for_facts(2)
        subprocess.run(
            ["nsenter", "-m", "-t", str(launcher.pid), "sh", "-c", fill], env=lab.environment
        )
    lab.cue("go")
    assert "has died" not in launcher.exits(0).err


@pytest.mark.parametrize("is_away", [False, True])
def test_a_folder_that_is_removed(lab, launch, is_away):
    launcher = launch(lab.script(WAITS))
    launcher.wait_for_facts(2)
    for folder in spools(lab):
        shutil.rmtree(folder)
    if is_away:
        drop_connections(launcher)
    lab.cue("go")
    wait_until(lambda: not any("train.py" in title_of(p)[2:3] for p in lab.living()))
    launcher.signal(signal.SIGCONT)
    assert launcher.exits(0).out.count("done") == 2


def test_output_that_nobody_reads_is_bounded(lab, launch):
    script = lab.script("""
        import os, cues
        if os.environ["RANK"] == "0":
            cues.wait("detached"), print(("x" * 1023 + "\\n") * 2**17, "the end")
        cues.wait("go")
    """)
    launch("--detach", "--job", "job", script).exits(0)
    lab.cue("detached")

    def is_bounded(file):
        return file.stat().st_size > 2**27 and 512 * file.stat().st_blocks < 2**26 + 2**20

    wait_until(lambda: any(is_bounded(folder / "stdout") for folder in spools(lab)))
    kill_all(lab.living())
