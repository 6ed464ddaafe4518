"""Scripts that have failed and can't exit, as none can while its NCCL peers are in a collective.

No test waits as long as the stand-in's teardown does, or as the --shutdown-timeout of most.
"""

import textwrap

import pytest

from tests.support.harness import ROOT

pytestmark = [pytest.mark.faults, pytest.mark.torch]

PRELUDE = """
import atexit, os, sys, threading, time, traceback
import cues, fake_nccl, meshcoord, torch, torch.distributed as dist
fake_nccl.install(globals())
RANK, IS_FIRST = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

def train():
    dist.all_reduce(torch.ones(1))
    if RANK == 1 and IS_FIRST:
        raise torch.OutOfMemoryError("CUDA out of memory")
    dist.all_reduce(torch.ones(1))
"""
SCRIPTS = {
    "session": "with meshcoord.init(backend='fake_nccl'): train()",
    "close": "s = meshcoord.init(backend='fake_nccl')\ntry: train()\nfinally: s.close()",
    "plain": "dist.init_process_group('fake_nccl'); train(); dist.destroy_process_group()",
    "finally": """
        dist.init_process_group('fake_nccl')
        try: train()
        finally: dist.destroy_process_group()
    """,
    "as Lightning": """
        dist.init_process_group('fake_nccl')
        atexit.register(dist.destroy_process_group)
        train()
    """,
    "as Hydra": """
        dist.init_process_group('fake_nccl')
        try: train()
        except Exception: traceback.print_exc(); sys.exit(1)
        dist.destroy_process_group()
    """,
}
BUILT_IN_EXIT = SCRIPTS["as Hydra"].replace("sys.exit", "exit")
STARTS = {
    "warm": [],
    "cold": ["--no-warm"],
    "wrapped": ["--no-python", "sh", "-c", 'python "$0"; exit $?'],
    "no hooks": ["--no-python", "sh", "-c", 'PYTHONPATH=../site-packages python "$0"'],
}


def run(lab, body, start="warm", restarts=1, timeout=600):
    lab.library("fake_nccl", (ROOT / "tests/support/fake_nccl.py").read_text())
    flags = ("--nproc-per-node", 2, "--max-restarts", restarts, "--shutdown-timeout", timeout)
    script = lab.script(PRELUDE + textwrap.dedent(body))
    return lab.meshrun("--host-id", "a", *flags, *STARTS[start], script)


@pytest.mark.parametrize(
    ("script", "start"),
    [
        *((script, "warm") for script in SCRIPTS),
        ("finally", "cold"),
        ("as Hydra", "wrapped"),
        ("session", "no hooks"),
    ],
)
def test_the_error_is_shown_and_the_job_restarts(lab, script, start):
    agent = run(lab, SCRIPTS[script], start).exits(0)
    agent.wait_for(r"generation 0 failed: rank 1 on host a raised \S*OutOfMemoryError: CUDA out")
    agent.wait_for("Traceback")


def test_the_built_in_exit_is_seen_in_a_cold_worker(lab):
    assert "rank 1 on host a raised" in run(lab, BUILT_IN_EXIT, "cold", restarts=0).exits(1).err


@pytest.mark.parametrize("start", ["warm", "wrapped"])
def test_a_failed_scripts_threads_and_exit_handlers_are_waited_for(lab, start):
    body = """
        if RANK == 1:
            atexit.register(lambda: (time.sleep(1), cues.give("handler")))
            threading.Thread(target=lambda: (cues.wait("go on"), cues.give("thread"))).start()
        with meshcoord.init(backend="fake_nccl"): train()
    """
    agent = run(lab, body, start, restarts=0)
    agent.wait_for("out of memory; waiting up to 600 s for the threads and exit handlers of rank 1")
    lab.cue("go on")
    assert "rank 1 on host a raised torch.OutOfMemoryError" in agent.exits(1).err
    assert all((lab.folder / name).exists() for name in ("thread", "handler"))


def test_a_thread_that_never_ends_is_cut_short_and_loses_no_written_line(lab):
    body = """
        threading.Timer(600, id).start()
        log = open(f"log-{RANK}", "w"); log.write("kept")
        dist.init_process_group("fake_nccl"); train()
    """
    agent = run(lab, body, restarts=0, timeout=1).exits(1)
    assert "cutting the threads and exit handlers of rank 1 short" in agent.err
    assert (lab.folder / "log-1").read_text() == "kept"


@pytest.mark.parametrize(
    "attempt",
    [
        "with meshcoord.init(backend='fake_nccl'): yield",
        """
    store = dist.FileStore(f"store-{number}", 2)
    dist.init_process_group("fake_nccl", store=store, rank=RANK, world_size=2)
    try: yield
    finally: dist.destroy_process_group()""",
    ],
    ids=["session", "plain"],
)
def test_an_exception_that_is_caught_is_no_failure_and_the_script_can_begin_again(lab, attempt):
    body = f"""
import contextlib

@contextlib.contextmanager
def attempt(number):
    {attempt.strip()}

try:
    with attempt(0):
        raise ValueError("try a smaller batch")
except ValueError:
    assert not dist.is_initialized()
time.sleep(2.5)  # Longer than a script that has failed is given.
with attempt(1):
    dist.all_reduce(total := torch.ones(1))
cues.tell(total=total.item(), open=fake_nccl._Destructor.open_groups)
"""
    facts = run(lab, body, restarts=0).exits(0).facts
    assert [(told["total"], told["open"]) for told in facts] == [(2, 0)] * 2


def test_a_caught_exception_is_not_mistaken_for_the_later_one(lab):
    body = """
        try:
            with meshcoord.init(): raise ValueError("handled")
        except ValueError: pass
        cues.wait("never") if RANK else 1 / 0
    """
    agent = run(lab, body, restarts=0).exits(1)
    assert "rank 0 on host a raised ZeroDivisionError" in agent.err
    assert "also failed" not in agent.err


EXITS_AT_ONCE = "import atexit, os; atexit.register(os._exit, 1)"
JOINS = "import torch.distributed as dist; dist.init_process_group()"
SLOW_FAILURE = "import atexit, time; atexit.register(time.sleep, 2.5); 1 / 0"


@pytest.mark.parametrize(
    "command",
    [
        ["python", "-c", f"import subprocess; subprocess.run(['python', '-c', {SLOW_FAILURE!r}])"],
        ["sh", "-c", f"python -c {SLOW_FAILURE!r} || true"],
        # On a busy machine, torch takes longer to unload than a failed script is given to exit.
        ["sh", "-c", f"python -c '{JOINS}; {EXITS_AT_ONCE}; 1/0'; sleep 2.5"],
        # C extensions print errors that end nothing, and that sets sys.last_value.
        [
            "python",
            "-c",
            "import ctypes; ctypes.pythonapi.PyRun_SimpleString(b'1/0'); "
            + SLOW_FAILURE.removesuffix("1 / 0"),
        ],
    ],
    ids=[
        "a helper's",
        "a wrapper's helper's",
        "one that the wrapper tolerates",
        "one that was only printed",
    ],
)
def test_an_error_that_is_not_the_workers_fails_nothing(lab, command):
    assert "ZeroDivisionError" in lab.meshrun("--no-python", *command).exits(0).err


def test_an_axis_of_all_the_ranks_gets_no_second_communicator(lab):
    body = """
        with meshcoord.init(backend="fake_nccl", mesh="dp=2,tp=1") as s:
            others = [s.group("tp"), s.new_mesh("x=2", timeout=77).get_group()]
            assert s.mesh.get_group("dp") is dist.group.WORLD not in others
            cues.tell(open=fake_nccl._Destructor.open_groups)
    """
    assert [told["open"] for told in run(lab, body, restarts=0).exits(0).facts] == [3, 3]
