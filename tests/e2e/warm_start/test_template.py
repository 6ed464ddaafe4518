"""What the template shares between workers, and when it is replaced or given up."""

import os
import re
import signal

import pytest

from tests.e2e.warm_start.comparison import LIBRARY, PROOF, TORCH_IS_WARM, WARM, compare, was_warm
from tests.support.harness import is_alive, wait_until

pytestmark = pytest.mark.frameworks(False)


@pytest.fixture(autouse=True)
def library(lab):
    lab.library("library", LIBRARY)


def test_user_code_is_read_afresh(lab):
    lab.write("model.py", "VERSION = 1")
    script = lab.script("""
        import cues, library, model
        cues.tell(versions=[1, model.VERSION])
        if model.VERSION == 1:
            cues.wait("edited")
            raise SystemExit(1)
    """)
    agent = lab.meshrun(*WARM, "--max-restarts", 1, script)
    agent.wait_for_facts(1)
    lab.write("model.py", "VERSION = 22")
    lab.script((lab.folder / script).read_text().replace("[1, ", "[2, "))
    lab.cue("edited")
    first, second = agent.exits(0).facts
    assert (first["versions"], second["versions"]) == ([1, 1], [2, 22])


@pytest.mark.parametrize(
    ("code", "why"),
    [
        (
            "import ctypes, faulthandler; ctypes.CDLL(None).prctl(15, b'allocator');"
            "faulthandler.dump_traceback_later(99)",
            "a thread, allocator, that",
        ),
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "a thread"),
        ("HELD = open('train.py')", "train.py open"),
        ("b'template' in open('/proc/self/cmdline', 'rb').read() and os.abort()", "process died"),
        ("assert b'template' not in open('/proc/self/cmdline', 'rb').read()", "AssertionError"),
    ],
)
def test_an_unfit_template_shares_nothing_and_says_so_in_one_line(lab, code, why):
    lab.library("library", f"{LIBRARY}\n    {code}")
    agent = lab.meshrun(*WARM, "--nproc-per-node", 2, lab.script(PROOF)).exits(0)
    [line] = re.findall("(?:starting cold|not sharing).*", agent.err)
    assert why in line
    assert not was_warm(lab)


@pytest.mark.parametrize(
    "code",
    [
        "VALUE = os.environ['RANK']",
        "VALUE = dict(os.environ)['RANK']",
        "open('log', 'a').write('x'); VALUE = os.getpid()",
    ],
)
def test_each_worker_goes_on_by_itself_from_what_cannot_be_shared(lab, code):
    lab.library("library", f"{LIBRARY}\n    {code}")
    script = lab.script(f"import cues\n{PROOF}cues.tell(value=library.VALUE)")
    first, second = lab.meshrun(*WARM, "--nproc-per-node", 2, script).exits(0).facts
    assert (first["value"] != second["value"], was_warm(lab)) == (True, True)


@pytest.mark.parametrize(
    "code",
    [
        "NAME = uuid.uuid4().hex",
        "def __getattr__(name): return uuid.uuid4().hex\nimport wave",
        "def getLogger(): return uuid.uuid4().hex\nNAME = getLogger()",
        "import numpy\nclass A:\n def __init_subclass__(c): c.x = uuid.uuid4().hex\n"
        "class B(A): lazily = numpy.ma\nNAME = B.x",
        "getLogger = lambda: uuid.uuid4().hex\nNAME = getLogger()",
        "class A:\n def __init_subclass__(c): c.x = uuid.uuid4().hex\nclass B(A): pass\nNAME = B.x",
    ],
)
def test_a_library_that_is_not_known_is_not_shared(lab, code):
    lab.library("named", f"import uuid\n{code}")
    script = lab.script("from named import NAME; import cues; cues.tell(name=NAME)")
    first, second = lab.meshrun("--nproc-per-node", 2, script).exits(0).facts
    assert first["name"] != second["name"]


@pytest.mark.faults
def test_an_import_that_hangs_in_the_template_ends_at_the_first_steps_timeout(lab):
    lab.library("torch", "import time\ntime.sleep(600)")
    agent = lab.meshrun("--first-step-timeout", 2, lab.script("import torch")).exits(1)
    assert "starting cold: the script's imports have taken over 20 s" in agent.err
    assert "no first step within 2 s" in agent.err


def test_a_template_that_dies_later_harms_no_worker_and_the_next_generation_is_cold(lab):
    script = lab.script("""
        import os, cues, library
        cues.tell(warm=library.IMPORTED_IN != os.getpid(), template=library.IMPORTED_IN)
        cues.wait("go")
        raise SystemExit(5 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
    """)
    agent = lab.meshrun(*WARM, "--max-restarts", 1, script)
    [first] = agent.wait_for_facts(1)
    os.kill(first["template"], signal.SIGKILL)
    wait_until(lambda: not is_alive(first["template"]))
    lab.cue("go")
    assert [facts["warm"] for facts in agent.exits(0).facts] == [True, False]
    assert "exited with code 5" in agent.err
    assert agent.err.count("starting cold: the template process died") == 1


DICE = """
    import random, numpy
    numpy.random.seed(None)
    pythons, numpys = random.Random(), numpy.random.default_rng()
    seeded = random.Random(1), numpy.random.default_rng(1)
"""


@pytest.mark.frameworks(True)
def test_every_worker_of_every_generation_has_its_own_random_streams(lab):
    script = lab.script(f"""
        import os, random, cues, meshcoord, numpy.random, torch, dice
        import multiprocessing, threading, sympy.core.random
        {TORCH_IS_WARM}
        assert threading.main_thread().native_id == os.getpid()
        draws = [random.random(), numpy.random.rand(), torch.rand(1, dtype=float).item()]
        draws += [sympy.core.random.random(), dice.pythons.random(), dice.numpys.random()]
        draws += [multiprocessing.current_process().authkey.hex()]
        cues.tell(draws=draws, seeded=[each.random() for each in dice.seeded])
        session = meshcoord.init(groups=False)
        session.barrier()
        raise SystemExit(session.generation == 0)
    """)
    lab.library("dice", DICE)
    flags = ("--preload", "dice", "--nproc-per-node", 2, "--max-restarts", 1)
    facts = lab.meshrun(*flags, script).exits(0).facts
    assert len({draw for told in facts for draw in told["draws"]}) == 4 * 7
    assert len({tuple(told["seeded"]) for told in facts}) == 1


@pytest.mark.frameworks(True)
def test_a_seed_that_a_preloaded_library_sets_is_kept(lab):
    seeds = "random.seed(0), numpy.random.seed(0), torch.manual_seed(0)"
    lab.library("library", f"{LIBRARY}\n    import random, numpy, torch; {seeds}")
    draws = "print(random.random(), numpy.random.rand(), torch.rand(1))"
    compare(lab, lab.script(f"{PROOF}import random, numpy, torch\n{draws}"))
    assert was_warm(lab)


@pytest.mark.faults
def test_a_victim_that_is_slow_to_exit_does_not_hold_up_the_restart(lab):
    script = lab.script("""
        import atexit, os, cues, library
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            atexit.register(cues.wait, "never")
            raise RuntimeError("Connection closed by peer [127.0.0.1]:1")
    """)
    lab.serve()
    agent = lab.agent("a", *WARM, "--max-restarts", 1, script, nnodes=1)
    lab.status(until=lambda status: status["cause"])
    assert "Connection closed by peer" in agent.exits(0).err


# The first generation runs CHANGE and fails. The second tells what it finds.
BETWEEN_GENERATIONS = """
import os, pathlib, cues, library
site = pathlib.Path(library.__file__).parent
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    {change}
    raise SystemExit(1)
{then}
"""
CHANGES = {
    "a new PYTHONPATH folder": (
        "os.mkdir('late'); pathlib.Path('late/extra.py').write_text('VERSION = 2')",
        "import extra; cues.tell(found=extra.VERSION)",
    ),
    "a new namesake earlier on the path": (
        "os.mkdir('late'); pathlib.Path('late/halves.py').write_text('VERSION = 2')",
        "import halves; cues.tell(found=halves.VERSION)",
    ),
    "an upgrade": (
        "for name in ('__init__', 'lazy'): (site / f'halves/{name}.py').write_text('VERSION=1')",
        "import halves.lazy; cues.tell(found=halves.VERSION + halves.lazy.VERSION)",
    ),
    "an optional dependency": (
        "(site / 'optional.py').write_text('VERSION = 2')",
        "import halves; cues.tell(found=halves.VERSION)",
    ),
}


@pytest.mark.parametrize("flag", ["--preload=library,halves", "--no-warm"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_generation_sees_what_was_installed_meanwhile(lab, change, flag):
    optional = "try: from optional import VERSION\nexcept ImportError: VERSION = 0"
    lab.library("halves/__init__", optional)
    lab.library("halves/lazy", "VERSION = 0")
    change, then = CHANGES[change]
    opening = "import halves" if "halves" in then else ""
    script = lab.script(opening + BETWEEN_GENERATIONS.format(change=change, then=then))
    path = {"PYTHONPATH": f"{lab.folder}/late:{lab.environment['PYTHONPATH']}"}
    agent = lab.meshrun(flag, "--max-restarts", 1, script, env=path).exits(0)
    assert agent.facts == [{"rank": 0, "found": 2}]
