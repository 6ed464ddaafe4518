"""Libraries that use each way to read or change the world as they are imported, warm and cold.

Each rank imports one of them, which has a world of its own.
"""

import contextlib
import subprocess

import pytest

from tests.e2e.warm_start.restarting import last, restarted, write
from tests.e2e.warm_start.ways import CHANGES, READS, World

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]
SCRIPT = """
import os, cues
way = __import__(f"way_{os.environ['LOCAL_RANK']}")
import harmless
generation = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
cues.tell(value=way.VALUE, is_ahead=way.AHEAD)
cues.wait(os.environ["CUES"] + str(generation))
raise SystemExit(generation == 0)
"""
HEAD = """
import os
AHEAD, VALUE = b"standby" in open("/proc/self/cmdline", "rb").read(), None
W, (PID, PORT) = os.environ["WORLDS"] + "/{rank}/", eval(os.environ["PLACES"])[{rank}]
"""


def groups(table):
    names = list(table)
    return [pytest.param(names[n : n + 12], id=names[n]) for n in range(0, len(names), 12)]


@contextlib.contextmanager
def job(lab, sources, *flags):
    """It yields once the first generation has made its imports."""
    lab.library("harmless", "")
    with contextlib.ExitStack() as stack:
        worlds = [World(lab.folder / f"worlds/{rank}") for rank in range(len(sources))]
        for rank, (world, source) in enumerate(zip(worlds, sources, strict=True)):
            stack.callback(world.close), world.reset()
            lab.library(f"way_{rank}", HEAD.format(rank=rank) + source)
        env = {"WORLDS": str(lab.folder / "worlds"), "CUES": f"{lab.folder}/end{len(flags)}-"}
        env["PLACES"] = str([(world.pid, world.port) for world in worlds])
        before = [world.look() for world in worlds]
        flags = (*flags, "--nproc-per-node", len(sources), "--max-restarts", 1)
        agent = lab.meshrun(*flags, lab.script(SCRIPT), env=env)
        agent.wait_for_facts(len(sources))

        def restart():
            lab.cue(env["CUES"] + "0")
            return agent.wait_for_facts(2 * len(sources))

        yield agent, worlds, before, restart
        lab.cue(env["CUES"] + "1"), agent.exits(0)


@pytest.mark.parametrize("names", groups(CHANGES))
def test_a_standby_changes_nothing_and_its_worker_all_that_a_cold_one_does(lab, names):
    # Nothing in a world can be undone, so only the second generation acts.
    guard = "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '1':\n    exec({!r})"
    sources, seen = [guard.format(CHANGES[name]) for name in names], []
    for flags in (["--no-warm"], []):
        with job(lab, sources, *flags) as (agent, worlds, before, restart):
            if not flags:
                agent.wait_for_standbys(len(names))
            looks = zip(names, worlds, before, strict=True)
            assert [name for name, world, then in looks if world.look() != then] == []
            restart()
            seen.append(dict(zip(names, map(World.look, worlds), strict=True)))
            assert [n for n, then in zip(names, before, strict=True) if seen[-1][n] == then] == []
    assert seen[0] == seen[1]


@pytest.mark.parametrize("names", groups(READS))
def test_the_next_worker_reads_the_world_as_it_is_by_then(lab, names):
    values = []
    for flags in (["--no-warm"], []):
        with job(lab, [f"VALUE = {READS[n]}" for n in names], *flags) as (
            agent,
            worlds,
            _,
            restart,
        ):
            if not flags:
                agent.wait_for_standbys(len(names))
            for world in worlds:
                world.move_on()
            told = [facts["value"] for facts in restart()]
            values.append(dict(zip(names, zip(told[::2], told[1::2], strict=True), strict=True)))
    assert [name for name, (first, second) in values[0].items() if first == second] == []
    assert values[0] == values[1]


def test_what_reads_a_world_that_stays_as_it_is_is_still_imported_ahead(lab):
    names = ["open", "a held file", "realpath", "a new file", "glob", "find_spec", "libc's access"]
    with job(lab, [f"VALUE = {READS[name]}" for name in names]) as (agent, _, _, restart):
        agent.wait_for_standbys(len(names))
        lab.write("checkpoints/step-1", ""), lab.write("train.log", "")
        assert [told["is_ahead"] for told in restart()] == [False, True] * len(names)


COMPILED = """
#include <stdio.h>
#include <stdlib.h>
__attribute__((constructor)) static void loaded(void) {{ {} }}
int port;
"""


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ('FILE *log = fopen("log", "a"); fputs("x", log); fclose(log);', "it changes"),
        ('extern int port; port = atoi(getenv("MASTER_PORT"));', "it may read MASTER_PORT"),
    ],
)
def test_compiled_code_is_held_to_the_same_rules(lab, code, why):
    source = lab.write("native.c", COMPILED.format(code))
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", "native.so", source], cwd=lab.folder, check=True
    )
    library = "import ctypes; PORT = ctypes.c_int.in_dll(ctypes.CDLL('./native.so'), 'port').value"
    found = "library.PORT == int(os.environ['MASTER_PORT']) or open('log').read()"
    agent = restarted(lab, write(lab, found=found, library=library))
    assert (last(agent)[1], why in agent.err) == ("xx" if "log" in code else True, True)


@pytest.mark.frameworks(True)
def test_a_file_that_torch_itself_writes_is_left_alone(lab):
    script = write(lab, library="import torch; torch.save(AHEAD, 'saved')")

    def check(agent):
        assert (lab.folder / "saved").stat().st_mtime_ns <= (lab.folder / "mark").stat().st_mtime_ns

    lab.script(
        (lab.folder / script).read_text().replace("cues.tell", "cues.give('mark'), cues.tell")
    )
    assert "it changes" in restarted(lab, script, meanwhile=check).err
