"""Workers that come from standbys, against cold ones. The libraries are small ones of our own."""

import signal

import psutil
import pytest

from tests.e2e.warm_start.restarting import LIBRARY, last, restarted, write
from tests.support.harness import kill_all, title_of, wait_until

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]


def test_each_rank_gets_its_own_imports(lab):
    library = "RANK, PID = os.environ['RANK'], os.getpid()"
    found = "[library.RANK, library.PID == os.getpid()]"
    agent = restarted(lab, write(lab, found=found, library=library), workers=2, restarts=2)
    assert [(told["ahead"], told["found"]) for told in agent.facts] == [
        (generation > 0, [rank, True]) for rank in "01" for generation in range(3)
    ]
    assert lab.living() == []


INTROSPECTION = """
import __main__, gc, signal, threading
import library
print(__file__, sorted(n for n in vars(__main__) if n.startswith("__")), library.MAIN is __main__)
print(sys.argv, sys.orig_argv, sys.path, gc.isenabled(), library.ARGV, library.HOME)
print(open("/proc/self/cmdline").read().rstrip("\\0").split("\\0"))
print(sorted(set(os.listdir("/proc/self/fd")) - {"200", "201", "202"}))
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
    "handlers and finalizers": (
        "import library; print(library.CALLS, sys.dont_write_bytecode)",
        """
        import gc, signal, sys
        CALLS, sys.dont_write_bytecode = [], True
        signal.signal(signal.SIGCHLD, lambda *_: CALLS.append("child"))
        def read(name): return open(f"/proc/self/{name}").read()
        def is_paused(): return "ready" in read("cmdline") and "1000" in read("oom_score_adj")
        gc.callbacks.append(lambda *_: is_paused() and CALLS.append("collected"))
        gc.set_threshold(1)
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
    "a call that configures a library": (
        """
        import lazy.heavy
        lazy.heavy.Model.configure("wide")
        import library
        print(library.SHAPE)
        """,
        "import lazy.heavy; SHAPE = lazy.heavy.Model.shape",
    ),
    "a patch, a seed and a computed variable": (
        """
        import json, random
        json.dumps.mark, os.environ["FAVOURITE_COLOUR"] = 1, str(generation)
        random.seed(generation), sys.argv.append("--more")
        import mine, library
        print(library.SEEN, library.COLOUR, random.random())
        """,
        """
        import json, random, sys, mine
        SEEN = json.dumps.mark, random.random(), sys.argv[:], mine.VALUE
        """,
    ),
    "imports in a function": (
        """
        def main():
            global library
            import library
            print("after the imports", b"standby" in open("/proc/self/cmdline", "rb").read())
        if __name__ == "__main__":
            main()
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
    lab.library("lazy/heavy", "class Model: configure = lambda s: setattr(Model, 'shape', s)")
    lab.library("lazy/user", "from lazy import Model")
    lab.library("once", "import os; os.environ['ONCE'] = 'yes'; print('only once')")
    lab.library("dotenv", "import os\ndef load_dotenv(): os.environ['FAVOURITE_COLOUR'] = 'red'")
    lab.write("mine.py", "VALUE = sum(range(4))")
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


# For each: the script's lines before the import, the library's code, and why it must wait.
LEFT_OUT = {
    "the rendezvous": ("", "os.environ['MASTER_PORT']", "it reads MASTER_PORT"),
    "a port of its own": ("", "os.putenv('MASTER_PORT', '1')", "it sets MASTER_PORT"),
    "a copy": ("", "ALL = os.environ.copy()", "it looks through all the variables"),
    "the kernel's copy": ("", "open('/proc/self/environ')", "it reads /proc/self/environ"),
    "the clock": ("", "BEGAN = time.time()", "it reads the clock"),
    "the date": ("import datetime; datetime.datetime.now()", "", "it reads the clock"),
    "the variables as text": ("", "ALL = repr(os.environ)", "it looks through all the variables"),
    "numpy's clock": ("import numpy; numpy.datetime64('now')", "", "it reads the clock"),
    "a name from the time": ("", "import uuid; ID = uuid.uuid1(1)", "it reads the clock"),
    "a stopwatch": ("", "BEGAN = time.perf_counter()", "it reads the clock"),
    "the clock, through compiled code": (
        "",
        "import collections; BEGAN = collections.defaultdict(time.time)[0]",
        "it reads the clock",
    ),
    **{
        f"C's {call}": ("", f"import ctypes as c; c.CDLL(None).{call}", "it reads the clock")
        for call in ("time(None)", "gettimeofday(None, None)", "timespec_get(bytes(16), 1)")
    },
    "a log line": ("", "import logging; logging.warning('began')", "it reads the clock"),
    "a temporary folder": ("", "import tempfile; tempfile.mkdtemp()", "it changes"),
    "the signal mask": ("", "import signal; signal.pthread_sigmask(0, [10])", "pthread_sigmask"),
    "the script's own effect": ("open('log', 'a').write('x')", "", "it changes"),
    "a port": (
        "",
        "import socket; SERVER = socket.create_server(('127.0.0.1', int(os.environ['PORT'])))",
        "it takes a port",
    ),
    "stdin": ("", "os.read(0, 1)", "it uses a standard stream"),
    "a copy of stdout": ("", "OUT = os.dup(1)", "it copies a standard stream"),
    "stdout opened again": ("", "OUT = open(1, 'w', closefd=False)", "it uses a standard stream"),
    "a thread after a compiled import": (
        "",
        "import ctypes, importlib.util as u; libc, THREAD = ctypes.CDLL(None), ctypes.c_ulong()\n"
        "u.module_from_spec(u.find_spec('_lsprof'))\n"
        "libc.pthread_create(ctypes.byref(THREAD), None, libc.getpid, None)",
        "it starts a thread",
    ),
    "a large file": ("", "open('large').read(1)", "large"),
    "a wait": ("", "time.sleep(0.01)", "clock_nanosleep"),
    "the process group": (
        "import torch.distributed as dist; dist.init_process_group('gloo')",
        "",
        "it reads MASTER_ADDR",
    ),
    "JAX's backend": (
        "",
        "import jax; DEVICES = jax.devices()",
        "it starts JAX's backend",
    ),
    "an error": ("", "assert not AHEAD, 'no'", "it raised AssertionError"),
    "a crash": ("", "import ctypes; AHEAD and ctypes.string_at(0)", "it crashes"),
}


@pytest.mark.parametrize("case", cases(LEFT_OUT))
def test_the_opening_pauses_before_what_cannot_be_done_ahead(lab, case):
    before, library, why = LEFT_OUT[case]
    lab.library("earlier", LIBRARY), lab.library("later", LIBRARY)
    lab.write("large", "x" * 2**23)
    body = f"import earlier\n{before}\nimport library, later"
    port = {"PORT": lab.address.rpartition(":")[2]}
    agent = restarted(lab, write(lab, body, "[earlier.AHEAD, later.AHEAD]", library), env=port)
    assert last(agent)[1] == [True, False]
    [line] = [line for line in agent.err.splitlines() if "not running all" in line]
    assert why in line


def test_an_import_after_the_opening_is_the_workers_own(lab):
    body = "def late():\n    cues.give('configured')\n    import library\n    return library\n"
    script = write(lab, f"import earlier\n{body}library = late()")
    lab.library("earlier", LIBRARY)
    agent = restarted(lab, script)
    assert (last(agent)[0], "not running" in agent.err) == (False, False)


@pytest.mark.frameworks(True)
def test_a_spare_runs_the_opening_up_to_where_it_needs_its_rank(lab):
    lab.library("ranked", f"RANK = __import__('os').environ['RANK']\n{LIBRARY}")
    script = write(lab, "import library, ranked", "[ranked.RANK, ranked.AHEAD]")
    lab.serve()
    a, b = lab.agents("--max-restarts", 1, script)
    a.wait_for_standbys(1), b.wait_for_standbys(1)
    spare = lab.agent("c", "--max-restarts", 1, script)
    spare.wait_for_standbys(1)
    kill_all([psutil.Process(b.pid)])
    spare.wait_for_facts(1), a.wait_for_facts(2)
    assert last(spare) == (True, ["1", False])
    assert last(a)[1][0] == "0"
    assert spare.out.count("top of generation") == 1


@pytest.mark.frameworks(True)
def test_where_the_template_has_no_torch_the_next_tcp_store_is_made_ahead_too(lab):
    found = "torch.distributed.init_process_group('gloo')"
    script = write(lab, "import earlier, torch, library", found)
    lab.library("earlier", LIBRARY)
    agent = lab.meshrun("--max-restarts", 1, script)
    agent.wait_for_facts(1), agent.wait_for_standbys(1)
    tree = psutil.Process(agent.pid).children(recursive=True)
    ahead = wait_until(lambda: [p for p in tree if title_of(p)[:1] == ["meshcoord next TCPStore"]])
    lab.cue("end-0"), agent.wait_for_facts(2)
    assert [agent.descendant("meshcoord TCPStore")] == ahead
    lab.cue("end-1")
    assert last(agent.exits(0))[0]
