"""A warm worker against plain `python -u`. Most cases preload a small library in torch's place."""

import gzip
import signal
import zipfile

import pytest

from tests.e2e.warm_start.comparison import LIBRARY, PROOF, TORCH_IS_WARM, WARM, compare, was_warm
from tests.support.harness import needs_jax

pytestmark = pytest.mark.frameworks(False)


@pytest.fixture(autouse=True)
def library(lab):
    lab.library("library", LIBRARY)


WITH_TORCH = pytest.mark.frameworks(True)
INTROSPECTION = """
import __main__, gc, signal, sys, threading
print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
print(sorted(name for name in vars(__main__) if name.startswith("__")), vars(__main__) is globals())
print(sys.argv, sys.orig_argv, sys.path, sys.flags, gc.isenabled(), threading.active_count())
print(open("/proc/self/cmdline").read().rstrip("\\0").split("\\0"))
print(sorted(set(os.listdir("/proc/self/fd")) - {"200", "201", "202"}))
print([signal.getsignal(s) for s in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
print(signal.set_wakeup_fd(-1), sys.stdout.write_through, sys.stdin.read())
"""


@pytest.mark.parametrize(
    "command",
    [
        ["sub/train.py", "--mesh", "", "-m", "é"],
        pytest.param(["link.py"], marks=WITH_TORCH),
        ["-m", "sub.train", "x"],
        ["-m", "sub"],
    ],
    ids=" ".join,
)
def test_the_script_sees_the_same_process(lab, command):
    for name in ("sub/train.py", "sub/__main__.py"):
        lab.write(name, PROOF + INTROSPECTION)
    (lab.folder / "link.py").symlink_to("sub/train.py")
    compare(lab, *command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert was_warm(lab)


ENDINGS = {
    "code": "raise SystemExit(42)",
    "message": "import sys; sys.exit('giving up')",
    "exception": "def f(): raise ValueError('x') from KeyError('y')\nf()",
    "interrupt": "raise KeyboardInterrupt",
    "signal": "os.kill(os.getpid(), 15)",
    "own hook": "import sys; sys.excepthook = lambda k, e, t: print(t.tb_lineno, t.tb_next)\n1/0",
    "atexit": "import atexit; atexit.register(print, 'bye'); raise OSError(2, 'x')",
    "thread": "import threading; threading.Timer(0.1, print, ['late']).start()",
    "unflushed": "f = open(os.dup(1), 'w'); f.write('kept')",
    "finalizer": "class A:\n def __del__(self): print('gone')\na = A()",
    "spawn": (
        "import multiprocessing as mp\nclass Result: pass\ndef work(_): return Result()\n"
        "if __name__ == '__main__':\n with mp.get_context('spawn').Pool(1) as pool:\n"
        "  print(type(pool.map(work, [0])[0]) is Result)\n os.remove('cold'); " + PROOF
    ),
}


@pytest.mark.parametrize("ending", [*ENDINGS, pytest.param("unflushed", marks=WITH_TORCH)])
def test_the_script_ends_the_same_way(lab, ending):
    compare(lab, lab.write("train.py", PROOF + ENDINGS[ending]))
    assert was_warm(lab)


@WITH_TORCH
def test_a_compressed_file_that_is_left_open_is_complete(lab):
    script = lab.script("import gzip, torch; log = gzip.open('log.gz', 'wt'); log.write('kept')")
    lab.meshrun(script).exits(0)
    assert gzip.decompress((lab.folder / "log.gz").read_bytes()) == b"kept"


def test_a_preloaded_module_is_out_of_sight_until_it_is_imported(lab):
    source = """
import importlib.util, os, sys
def look(): print("library" in sys.modules, os.environ.get("SET_BY_LIBRARY"))
print(importlib.util.find_spec("library").origin)
look()
"""
    compare(lab, lab.script(source + PROOF + "look()"))


@pytest.mark.frameworks(True)
def test_warning_filters_end_up_in_the_same_order(lab):
    source = "import warnings; warnings.simplefilter('error'); import torch\n"
    compare(lab, lab.script(source + PROOF + "print(*warnings.filters, sep='\\n')"))
    assert was_warm(lab)


@pytest.mark.parametrize("entry", ["'{}'", "os.path.join('{}')"], ids=["constant", "computed"])
@pytest.mark.parametrize("where", [".", "vendored", "vendor.zip", "vendor.zip/inner"])
def test_the_users_own_module_of_the_same_name_wins(lab, where, entry):
    if where.startswith("vendor.zip"):
        with zipfile.ZipFile(lab.folder / "vendor.zip", "w") as archive:
            archive.writestr(f"{where}/library.py".partition("/")[2], "print('mine')")
    else:
        lab.write(f"{where}/library.py", "print('mine')")
    added = entry.format("vendored" if where == "." else where)
    script = lab.script(
        f"import os, sys; sys.path.insert(0, {added}); print('once')\nimport library"
    )
    assert compare(lab, script).out == "once\nmine\n"


@pytest.mark.frameworks(True)
def test_the_users_own_module_wins_over_one_of_the_standard_library(lab):
    lab.write("socket.py", "print('mine')")
    script = lab.script("import socket\nif 0: import torch")
    agent = compare(lab, script, flags=())
    assert agent.out == "mine\n"
    assert "socket.py hides a module that is already loaded" in agent.err


@pytest.mark.frameworks(True)
def test_a_module_that_only_we_have_loaded_gives_way_in_any_folder(lab):
    lab.write("src/resource.py", "print('mine')")
    source = "import sys; sys.path.insert(0, os.path.realpath('src'))\nimport resource, torch"
    assert compare(lab, lab.script(PROOF + source)).out == "mine\n"


def test_a_stand_in_that_the_script_puts_in_sys_modules_wins(lab):
    lab.library("big", "import library")
    script = lab.script("import sys; sys.modules['library'] = sys; import big; print(big.library)")
    assert compare(lab, script, flags=["--preload", "big"]).out == "<module 'sys' (built-in)>\n"


@pytest.mark.parametrize("file", ["train.py", "table.py"])
def test_code_that_is_too_deep_for_a_tree_runs(lab, file):
    lab.script(PROOF + "import table")
    branches = "".join(f"elif x == {n}: print({n})\n" for n in range(1, 600))
    lab.write(file, f"{PROOF}x = 5\nif x == 0: pass\n{branches}")
    assert compare(lab, "train.py").out == "5\n"


@pytest.mark.frameworks(True)
def test_no_warm_starts_a_new_interpreter(lab):
    script = lab.script("import sys, torch; print('meshcoord_agent' in sys.modules)")
    assert lab.meshrun("--no-warm", script).exits(0).out == "False\n"


def test_an_import_hook_gets_to_compile_the_script(lab):
    hook = """
        import sys
        from importlib.machinery import PathFinder, SourceFileLoader
        class Hook(SourceFileLoader):
            def source_to_code(self, data, path): return compile("print('hooked')", path, "exec")
            def find_spec(name, path, target=None):
                if name == "package.train" and (spec := PathFinder.find_spec(name, path)):
                    spec.loader = Hook(name, spec.origin)
                    return spec
        sys.meta_path.insert(0, Hook)
        sys.dont_write_bytecode = True
    """
    lab.library("hook", hook)
    lab.write("package/__init__.py", "import hook"), lab.write("package/train.py", "import library")
    assert compare(lab, "-m", "package.train", flags=["--preload", "hook"]).out == "hooked\n"


@pytest.mark.frameworks(True)
def test_data_loaders_fork_and_spawn(lab):
    script = lab.script(f"""
        import os, meshcoord, torch
        from torch.utils.data import DataLoader

        class Squares:
            def __len__(self): return 4
            def __getitem__(self, index): return torch.tensor(index) ** 2

        if __name__ == "__main__":
            {TORCH_IS_WARM}
            with meshcoord.init() as session:
                for how in ("fork", "spawn"):
                    loader = DataLoader(Squares(), 4, num_workers=1, multiprocessing_context=how)
                    print(list(loader))
                session.barrier()
    """)
    assert lab.meshrun(script).exits(0).out == "[tensor([0, 1, 4, 9])]\n" * 2


@pytest.mark.frameworks(True)
@pytest.mark.faults
def test_seeding_does_not_fix_the_compilers_settings_or_the_temporary_folder(lab):
    lab.library("tuner", "import os; os.environ['TORCHDYNAMO_SUPPRESS_ERRORS'] = '1'")
    script = lab.script("""
        import os, pickle, tempfile, torch
        torch.manual_seed(0), pickle.dumps(torch.manual_seed), torch.optim
        print(tempfile.tempdir)
        import tuner
        print(torch._dynamo.config.suppress_errors)
    """)
    assert compare(lab, script, flags=()).out.endswith("\nTrue\n")


def both_ways(lab, *arguments, **settings):
    """What the workers tell, which must be the same warm and cold."""
    cold = lab.meshrun("--no-warm", *arguments, **settings).exits(0).facts
    assert lab.meshrun(*WARM, *arguments, **settings).exits(0).facts == cold
    return cold


@pytest.mark.parametrize("runtime", ["torch", pytest.param("jax", marks=needs_jax)])
@pytest.mark.frameworks(True)
def test_the_users_sitecustomize_runs_in_each_worker_and_in_no_template(lab, runtime):
    source = """
        import builtins, os, sys
        if sys.orig_argv[1] == "-u":
            with open("ran", "a") as log:
                print(os.environ.get("LOCAL_RANK"), file=log)
            builtins.SAW = [os.environ.get("LOCAL_RANK"), sys.argv, os.getcwd() in sys.path]
    """
    lab.library("sitecustomize", source)
    script = lab.script(f"import cues\n{PROOF}cues.tell(saw=SAW)")
    facts = both_ways(lab, "--runtime", runtime, "--nproc-per-node", 2, script)
    assert [told["saw"] for told in facts] == [[rank, [script], False] for rank in "01"]
    assert sorted((lab.folder / "ran").read_text().split()) == ["0", "0", "1", "1"]


@pytest.mark.frameworks(True)
def test_log_lines_follow_a_stream_that_was_replaced_before_the_import(lab):
    lab.library("chatty", "import sys\ndef say(text, file=sys.stderr): print(text, file=file)")
    script = lab.script(f"""
        import io, logging, os, sys
        sys.stderr = mine = io.StringIO()
        import torch, chatty
        logging.getLogger("torch.distributed").warning("from torch")
        chatty.say("from chatty")
        print([line[-11:] for line in mine.getvalue().splitlines()])
        {TORCH_IS_WARM}
    """)
    agent = compare(lab, script, flags=["--preload", "chatty"])
    assert agent.out == "[' from torch', 'from chatty']\n"
