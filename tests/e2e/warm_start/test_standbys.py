"""Workers that come from standbys, against cold ones. The libraries are small ones of our own."""

import signal

import psutil
import pytest

from tests.e2e.warm_start.restarting import LIBRARY, last, restarted, write
from tests.support.harness import kill_all, wait_until

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]


def test_each_rank_gets_its_own_imports_with_their_threads(lab):
    library = "RANK, PID = os.environ['RANK'], os.getpid()"
    found = "[library.RANK, library.PID == os.getpid(), library.THREAD.is_alive()]"
    agent = restarted(lab, write(lab, found=found, library=library), workers=2, restarts=2)
    assert [(told["ahead"], told["found"]) for told in agent.facts] == [
        (generation > 0, [rank, True, True]) for rank in "01" for generation in range(3)
    ]
    assert lab.living() == []


INTROSPECTION = """
import __main__, gc, signal, threading
import library
print(__file__, sorted(n for n in vars(__main__) if n.startswith("__")), library.MAIN is __main__)
print(sys.argv, sys.orig_argv, sys.path, gc.isenabled(), library.ARGV, library.HOME)
print(open("/proc/self/cmdline").read().rstrip("\\0").split("\\0"))
print(sorted(set(os.listdir("/proc/self/fd")) - {"200", "201", "202", "203"}))
print(os.readlink("/proc/self/fd/0"))
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.sigpending())
print(open("/proc/self/oom_score_adj").read(), os.nice(0), os.sched_getscheduler(0))
print(threading.main_thread().native_id == os.getpid(), sorted(os.environ.keys() - {"PYTHONPATH"}))
"""
# For each, the script and its library. Whatever they print must be the same, warm and cold.
SAME_AS_COLD = {
    "process": (
        INTROSPECTION,
        "import sys, __main__ as MAIN; ARGV, HOME = sys.argv[:], sys.path[0]",
    ),
    "effects wait for the import": (
        """
        import logging, random, signal, warnings
        def look():
            print("library" in sys.modules, os.environ.get("SET"), sys.excepthook.__name__)
            print(warnings.filters[0][0], signal.getsignal(signal.SIGUSR2), logging.root.level)
        look()
        import library
        look(), print(random.random())
        """,
        """
        import logging, random, signal, sys, warnings
        os.environ["SET"] = "yes"
        warnings.simplefilter("once"), signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        logging.root.setLevel(5), random.seed(1)
        sys.excepthook = print
        """,
    ),
    "output and warnings": (
        """
        import io, warnings
        warnings.filterwarnings("ignore", "unwanted")
        sys.stderr = mine = io.StringIO()
        import library
        library.log.warning("logged"), print("late")
        print(mine.getvalue())
        """,
        """
        import logging, sys, warnings
        print("hello"), print("careful", file=sys.stderr), os.write(1, b"native\\n")
        warnings.warn("unwanted"), warnings.warn("wanted")
        log = logging.Logger("library")
        log.addHandler(logging.StreamHandler())
        write = sys.stdout.write
        sys.stdout.write = lambda text: write(text.replace("late", "wrapped"))
        """,
    ),
    "lazy package": (
        """
        import library, lazy
        print("lazy.heavy" in sys.modules, "heavy" in vars(lazy), "Model" in vars(lazy))
        print(sys.modules[lazy.Model.__module__].__name__)
        import lazy.user
        print(lazy.user.Model is lazy.Model)
        """,
        "",
    ),
    "an import that is not made again": (
        """
        if generation == 0:
            import once
        import library
        print("once" in sys.modules, os.environ.get("ONCE"))
        """,
        "",
    ),
    "a folder at the end of the path": (
        """
        sys.path.append("more/site-packages")
        import library
        """,
        "",
    ),
    "the default dtype": (
        """
        import library, torch
        torch.set_default_dtype(torch.float64)
        import tensors
        print(tensors.ONE.dtype)
        """,
        "",
    ),
    "constants and .env": (
        """
        import dotenv
        dotenv.load_dotenv()
        os.environ["SHADE"] = "dark"
        sys.path.insert(0, os.path.abspath("elsewhere"))
        import library
        print(library.SHADE, library.COLOUR)
        """,
        "SHADE = os.environ['SHADE']",
    ),
}
LAZY = """
import importlib
def __getattr__(name):
    if name != "Model":
        raise AttributeError(name)
    return globals().setdefault(name, importlib.import_module("lazy.heavy").Model)
"""


def cases(table):
    """Only those that use a framework have one installed."""
    uses_one = {case: "torch" in str(parts) or "jax" in str(parts) for case, parts in table.items()}
    return [pytest.param(case, marks=pytest.mark.frameworks(uses_one[case])) for case in table]


@pytest.mark.parametrize("case", cases(SAME_AS_COLD))
def test_a_worker_from_a_standby_behaves_as_a_cold_one(lab, case):
    lab.library("lazy/__init__", LAZY)
    lab.library("lazy/heavy", "class Model: pass")
    lab.library("lazy/user", "from lazy import Model")
    lab.library("once", "import os; os.environ['ONCE'] = 'yes'; print('only once')")
    lab.library("dotenv", "import os\ndef load_dotenv(): os.environ['FAVOURITE_COLOUR'] = 'red'")
    lab.write(".env", "FAVOURITE_COLOUR='red'")
    lab.write("more/site-packages/library.py", "raise SystemExit('the wrong one')")
    lab.library("tensors", "import torch; ONE = torch.ones(1)")
    body, library = SAME_AS_COLD[case]
    script = write(lab, body, library=library)

    def signal_standbys(agent):
        for standby in agent.standbys():
            standby.send_signal(signal.SIGUSR1)

    cold = restarted(lab, script, "--no-warm")
    warm = restarted(lab, script, meanwhile=signal_standbys)
    assert last(warm)[0], warm
    assert warm.out.replace('"ahead": true', '"ahead": false') == cold.out


# For each: the script's lines before the import, the library's code, and why it is left out.
LEFT_OUT = {
    "the rendezvous": ("", "os.environ['MASTER_PORT']", "it depends on MASTER_PORT"),
    "a copy": ("", "ALL = os.environ.copy()", "library keeps a copy of all the variables"),
    "a computed value": (
        "import tuner; tuner.set('FAVOURITE_COLOUR', str(generation))",
        "",
        "it depends on FAVOURITE_COLOUR",
    ),
    "a seed": (
        "import random; random.seed(1)",
        "import random; random.random()",
        "it depends on Python's random generator",
    ),
    "logging": (
        "import logging; logging.basicConfig()",
        "import logging; logging.root.hasHandlers()",
        "it depends on the root logger",
    ),
    "the command line": (
        "sys.argv.append('--more')",
        "import sys\ndef parse(flags=sys.argv[1:]): pass",
        "it depends on sys.argv",
    ),
    "a patch": (
        "import tuner; tuner.set = None",
        "from tuner import set; assert set is None or AHEAD",
        "it depends on the script's patch of set",
    ),
    "a stand-in module": (
        "sys.modules['tuner'] = None",
        "try: import tuner\nexcept ImportError: pass",
        "it depends on the script's patch of tuner",
    ),
    "the user's module": ("", "import mine", "mine.py, which is your own code"),
    "the worker's file": ("", "open('log', 'w').write('kept')", "it overwrites or removes"),
    "a file that the script writes": (
        "open('config', 'w').write(str(generation))",
        "open('config').read()",
        "config, which the job writes",
    ),
    "a port": (
        "",
        "import socket; SERVER = socket.create_server(('127.0.0.1', int(os.environ['PORT'])))",
        "it listens on port",
    ),
    "a lock": (
        "",
        "import fcntl; LOCK = open(f'lock-{AHEAD}', 'a'); fcntl.flock(LOCK, fcntl.LOCK_EX)",
        "it keeps a lock on",
    ),
    "a Unix socket": (
        "",
        "import socket\nwith socket.socket(socket.AF_UNIX) as s: s.connect_ex('socket')",
        "it connects to 'socket'",
    ),
    "a helper process": (
        "",
        "import subprocess as s; HELPER = s.Popen(['cat'], stdin=s.PIPE)",
        "it leaves a process running",
    ),
    "a copy of stdout": ("", "OUT = os.dup(1)", "it keeps a copy of stdout"),
    "the process group": (
        "import torch.distributed as dist; dist.init_process_group('gloo')",
        "import torch.distributed as dist\ndef ask(): dist.is_initialized()\nask()",
        "it depends on torch's process group",
    ),
    "JAX's backend": (
        "import jax; jax.distributed.initialize()",
        "import jax.numpy as jnp; EPSILON = jnp.array(1e-3)",
        "it starts JAX's backend",
    ),
    "JAX's client": (
        "import jax; jax.distributed.initialize()",
        "import jax; jax.distributed.is_initialized()",
        "it depends on JAX's distributed client",
    ),
    "an error": ("", "assert not AHEAD, 'no'", "it raised AssertionError: no"),
    "a crash": ("", "AHEAD and os.abort()", "it ended the process"),
}


@pytest.mark.parametrize("case", cases(LEFT_OUT))
def test_an_import_that_cannot_be_made_ahead_is_left_to_the_script(lab, case):
    before, library, why = LEFT_OUT[case]
    lab.library("tuner", "import os\ndef set(*pair): os.environ.__setitem__(*pair)")
    lab.library("other", LIBRARY.replace("COLOUR", "FOOD"))
    lab.write("mine.py", "import os; open(f'mine-{os.getpid()}', 'x')")
    script = write(lab, f"{before}\nimport library, other", "other.AHEAD", library)

    def check_files(agent):
        assert len(list(lab.folder.glob("mine-*"))) <= 1
        assert case != "the worker's file" or (lab.folder / "log").read_text() == "kept"

    port = {"PORT": lab.address.rpartition(":")[2]}
    agent = restarted(lab, script, meanwhile=check_files, env=port)
    assert last(agent) == (False, True)
    [line] = [line for line in agent.err.splitlines() if "not importing library ahead" in line]
    assert why in line


def test_the_libraries_below_one_that_is_left_out_are_still_imported_ahead(lab):
    lab.library("plain", LIBRARY.replace("COLOUR", "FOOD"))
    lab.library("coloured", LIBRARY)
    library = """
        os.environ["MASTER_PORT"]
        os.environ["FAVOURITE_COLOUR"] = "red"
        import plain, coloured
    """
    found = "[library.plain.AHEAD, library.coloured.AHEAD, library.coloured.COLOUR]"
    agent = restarted(lab, write(lab, found=found, library=library))
    assert last(agent) == (False, [True, False, "red"])


def test_a_folder_that_the_script_works_out_first_is_expected_at_once(lab):
    script = write(lab, found="library.COLOUR")
    top = "import os; os.environ.setdefault('FAVOURITE_COLOUR', os.path.join(os.getcwd(), 'hf'))"
    lab.script(top + "\n" + (lab.folder / script).read_text())
    assert last(restarted(lab, script)) == (True, str(lab.folder / "hf"))


def test_a_computed_value_is_expected_once_two_starts_have_had_it(lab):
    body = "import tuner; tuner.set('FAVOURITE_COLOUR', 'secret' + 'red')\nimport library"
    lab.library("tuner", "import os\ndef set(*pair): os.environ.__setitem__(*pair)")
    script = write(lab, body, "library.COLOUR")
    agent = restarted(lab, script, restarts=2)
    assert [(told["ahead"], told["found"]) for told in agent.facts] == [
        (ahead, "secretred") for ahead in (False, False, True)
    ]
    [history] = lab.home.glob(".cache/meshcoord/*/*")
    assert "library" in history.read_text()
    assert "secretred" not in history.read_text()
    assert last(restarted(lab, script)) == (True, "secretred")


@pytest.mark.parametrize("has_history", [False, True], ids=["source", "history"])
@pytest.mark.frameworks(True)
def test_a_spare_imports_ahead_what_does_not_depend_on_its_rank(lab, has_history):
    lab.library("ranked", f"{LIBRARY}RANK = os.environ['RANK']")
    lab.library("hidden", LIBRARY)
    body = "import library, ranked\nhidden = __import__('hid' + 'den')"
    script = write(lab, body, "[ranked.RANK, hidden.AHEAD]")
    lab.serve()
    a, b = lab.agents("--max-restarts", 1, script)
    a.wait_for_standbys(1), b.wait_for_standbys(1)
    wait_until(lambda: list(lab.home.glob(".cache/meshcoord/*/*.json")))
    cache = {} if has_history else {"XDG_CACHE_HOME": str(lab.home / "another")}
    spare = lab.agent("c", "--max-restarts", 1, script, env=cache)
    spare.wait_for_standbys(1)
    kill_all([psutil.Process(b.pid)])
    spare.wait_for_facts(1), a.wait_for_facts(2)
    assert last(spare) == (True, ["1", has_history])
    assert last(a) == (True, ["0", True])
    assert spare.out.count("top of generation") == 1
