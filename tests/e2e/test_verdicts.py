"""Verdicts on failures, with real workers."""

import os
import re
import secrets
from pathlib import Path

import pytest

from tests.support.harness import wait_until

pytestmark = pytest.mark.faults
TWO_BY_TWO = ("--nproc-per-node", 2, "--mesh", "dp=2,tp=2")


def test_every_agent_and_why_give_one_verdict_for_an_unmodified_script(lab):
    script = lab.script("""
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if (dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, "0"):
            print("reading shard 7")
            dist.destroy_process_group()
            raise ValueError("bad \\x1b[2J batch")
        dist.barrier()
        dist.destroy_process_group()
    """)
    lab.serve()
    agents = lab.agents(*TWO_BY_TWO, "--max-restarts", 1, script)
    told = {re.search(r"meshrun: (generation 0 f.*\n(  .*\n)+)", a.exits(0).err)[1] for a in agents}
    [verdict] = told
    assert lab.ask("why", "job").exits(0).out.startswith(verdict)
    for part in ("rank 3 on host b raised ValueError", "dp=1,tp=1", "reading shard 7", "line 7"):
        assert part in verdict
    assert "\x1b" not in verdict
    assert re.search("the restart took .* to stop the workers.* to start", agents[0].err)

    why = lab.why()
    assert (why["generation"], why["cause"]["kind"], why["cause"]["rank"]) == (0, "exception", 3)
    assert sorted(why["victims"] + why["stopped"]) == [0, 1, 2]
    assert why["timings"]["starting"] > 0


@pytest.fixture
def small_cgroup():
    """A child of our own, in which a process may have 300 MiB."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    ours = {controllers: path.lstrip("/") for _, controllers, path in lines}
    old = "memory" in ours
    parent = Path("/sys/fs/cgroup", "memory" if old else "", ours["memory" if old else ""])
    group = parent / f"meshtest-{secrets.token_hex(4)}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(300 * 2**20))
        (group / ("memory.swappiness" if old else "memory.swap.max")).write_text("0")
    except OSError as error:
        if group.is_dir():
            group.rmdir()
        pytest.skip(f"can't make a memory cgroup: {error}")
    yield lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    wait_until(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


def test_a_kill_for_want_of_memory_is_called_that(small_cgroup, lab):
    script = lab.script("hoard = [b'x' * 2**24 + bytes([n]) for n in range(64)]")
    agent = lab.meshrun(script, preexec_fn=small_cgroup)
    assert "rank 0 on host" in agent.exits(137).err
    assert "ran out of memory" in agent.err


def test_a_lost_peer_is_reported_even_if_an_exit_handler_exits_with_0(lab):
    script = lab.script("""
        import atexit, os, cues, torch
        if os.environ["RANK"] == "1":
            cues.wait("never")
        atexit.register(lambda: (cues.wait("reported"), os._exit(0)))
        raise RuntimeError("Connection closed by peer [127.0.0.1]:1")
    """)
    lab.serve()
    agent = lab.agent("a", "--nproc-per-node", 2, script, nnodes=1)
    lab.status(until=lambda status: status["cause"])
    lab.cue("reported")
    assert "Connection closed by peer" in agent.exits(1).err
    assert "twice" not in agent.err


REAL_ERRORS = {
    "state_dict": (
        """
        def net(width):
            return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(40)))
        net(2).load_state_dict(net(3).state_dict())
        """,
        "loading state_dict for Sequential: size mismatch for 0.weight",
    ),
    "loader": (
        """
        class Shards(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, index): return open("shard-7.bin")
        list(torch.utils.data.DataLoader(Shards(), num_workers=1))
        """,
        "caused by FileNotFoundError: [Errno 2] No such file or directory: 'shard-7.bin'",
    ),
    "checkpoint": (
        """
        import os, resource, torch.distributed.checkpoint as dcp
        torch.distributed.init_process_group("gloo")
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))  # It fails as a full disk does.
        dcp.async_save({"w": torch.ones(2**20)}, checkpoint_id="saved").result()
        """,
        "caused by OSError: [Errno 27] File too large",
    ),
}


@pytest.mark.parametrize("start", ["--no-warm", "--max-restarts=0"], ids=["cold", "warm"])
@pytest.mark.parametrize("case", REAL_ERRORS)
def test_the_verdict_has_the_real_error_and_the_scripts_own_line(lab, case, start):
    code, error = REAL_ERRORS[case]
    script = lab.script(f"\n        import torch{code}")
    lab.serve()
    lab.agent("a", start, script, nnodes=1).exits(1)
    cause = lab.why()["cause"]
    assert error in cause["detail"]
    assert f"    {code.split(chr(10))[-2].strip()}" in cause["output"]


@pytest.mark.parametrize(
    ("ending", "start", "detail"),
    [
        ("sys.exit('loss is NaN')", "--no-warm", "code 1: loss is NaN"),
        ("raise SystemExit('loss is NaN')", "--max-restarts=0", "code 1: loss is NaN"),
        ("raise SystemExit('loss is NaN')", "--no-warm", "code 1"),
    ],
)
def test_an_exit_is_not_blamed_on_a_traceback_that_was_handled(lab, ending, start, detail):
    script = lab.script(f"""
        import logging, sys
        try:
            import flash_attention
        except ImportError:
            logging.exception("falling back")
        {ending}
    """)
    lab.serve()
    lab.agent("a", start, script, nnodes=1).exits(1)
    cause = lab.why()["cause"]
    assert (cause["kind"], cause["detail"], cause["output"][-1]) == ("exit", detail, "loss is NaN")
