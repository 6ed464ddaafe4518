"""JAX in real workers, with real collectives between processes."""

import re
import signal

import pytest

from tests.support.harness import BIN, ROOT, free_port, needs_jax

pytestmark = needs_jax

UNMODIFIED = """
        import atexit, os, signal, sys, cues, jax
        from jax.experimental import multihost_utils

        def everyones(value):
            return multihost_utils.process_allgather(jax.numpy.array(value)).tolist()

        jax.distributed.initialize()
        rank = jax.process_index()
"""
STARTS = {
    "warm": [],
    "cold": ["--no-warm"],
    "wrapped": ["--runtime", "jax", "--no-python", "python"],
}


@pytest.mark.faults
def test_a_job_goes_spmd_per_device_spmd_across_two_agents(lab):
    script = lab.script("""
        import atexit, cues, jax, meshcoord, numpy
        from jax.sharding import NamedSharding, PartitionSpec

        with meshcoord.init() as s:
            grid = numpy.arange(4).reshape(s.mesh.devices.shape)
            layout = NamedSharding(s.mesh, PartitionSpec(*s.mesh.axis_names))
            spread = jax.make_array_from_callback(grid.shape, layout, grid.__getitem__)
            cues.tell(
                place=[s.generation, s.mode, s.world_size, s.coords],
                owners=[device.process_index for device in s.mesh.devices.flat],
                mine=[shard.data.item() for shard in spread.addressable_shards],
                total=int(jax.jit(lambda x: x.sum())(spread)),
                experts=dict(s.new_mesh("edp=-1,ep=4").shape),
            )
            s.barrier()
            if s.generation == 0:
                try:
                    meshcoord.init(mode="per-device")
                except meshcoord.UsageError as error:
                    print(error)
                atexit.register(print, "left in good order")
                s.restart(mode="per-device")
            if s.generation == 1:
                print("ready")
                cues.wait("never")
    """)
    lab.serve()
    flags = ("--devices-per-host", 2, "--mesh", "dp=2,tp=2", "--shutdown-timeout", 10**6)
    a, b = lab.agents(*flags, script)
    b.wait_for("ready", times=2)
    assert lab.status()["ranks"][3]["report"]["runtime"] == "jax"
    lab.ask("restart", "job", "--mesh", "dp=3").is_refused("needs 3 devices")
    lab.ask("restart", "job", "--mode", "spmd", "--mesh", "x=4,y=1").exits(0)
    a.exits(0), b.exits(0)

    told = sorted(b.facts, key=lambda facts: facts["place"][0])
    assert [(facts["rank"], facts["place"], facts["owners"], facts["mine"]) for facts in told] == [
        (1, [0, "spmd", 2, {"dp": 1, "tp": 0}], [0, 0, 1, 1], [2, 3]),
        (2, [1, "per-device", 4, {"dp": 1, "tp": 0}], [0, 1, 2, 3], [2]),
        (3, [1, "per-device", 4, {"dp": 1, "tp": 1}], [0, 1, 2, 3], [3]),
        (1, [2, "spmd", 2, {"x": 2, "y": 0}], [0, 0, 1, 1], [2, 3]),
    ]
    assert all((f["total"], f["experts"]) == (6, {"edp": 1, "ep": 4}) for f in told)
    assert "session.restart(mode='per-device')" in b.out
    assert "left in good order" in b.out
    status = lab.status()
    assert (status["mode"], status["restarts"], status["cause"]) == ("spmd", 0, None)
    assert [device["coords"]["x"] for device in status["ranks"][1]["devices"]] == [2, 3]


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.faults
def test_an_unmodified_script_runs_on_loopback_only_and_past_a_proxy(lab, start):
    body = """
        import psutil, site, meshcoord
        ranks = everyones(rank)
        sockets = psutil.Process().net_connections()
        listening = {c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == "LISTEN"}
        cues.tell(ranks=ranks, devices=jax.device_count(), listening=list(listening))
        assert meshcoord.init().mesh.size == 4 and site.CUSTOMIZED
    """
    lab.library("sitecustomize", "import site; site.CUSTOMIZED = True")
    lab.serve()
    proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}"}
    flags = ("--devices-per-host", 2, *STARTS[start])
    for rank, agent in enumerate(lab.agents(*flags, lab.script(UNMODIFIED + body), env=proxy)):
        told = {"rank": rank, "ranks": [0, 1], "devices": 4, "listening": ["127.0.0.1"]}
        assert agent.exits(0).facts == [told]
        assert "cold" not in agent.err


@pytest.mark.faults
@pytest.mark.parametrize(
    ("start", "rank", "fault", "verdict"),
    [
        ("warm", 1, "raise ValueError('bad batch')", "raised ValueError: bad batch"),
        ("warm", 0, "os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
        ("warm", 1, "os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
        ("cold", 0, "raise SystemExit(7)", "exited with code 7"),
        ("wrapped", 1, "sys.exit(7)", "exited with code 7"),
        ("wrapped", 0, "1 / 0", "raised ZeroDivisionError"),
    ],
)
def test_a_failure_ends_the_generation_long_before_jax_would(lab, start, rank, fault, verdict):
    """JAX alone takes 100 s or more, which is longer than any test waits."""
    body = f"""
        everyones(rank)
        try:
            if rank == {rank} and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                __import__("threading").Timer(600, id).start()
                log = open("log", "w"); log.write("kept")
                {fault}
            cues.tell(ranks=everyones(rank))
        finally:
            jax.distributed.shutdown()
    """
    flags = ("--mode", "per-device", "--nproc-per-node", 2, "--max-restarts", 1, *STARTS[start])
    flags = ("--shutdown-timeout", 1, *flags)  # For the timer, which never ends.
    agent = lab.meshrun("--host-id", "a", *flags, lab.script(UNMODIFIED + body)).exits(0)
    assert f"generation 0 failed: rank {rank} on host a {verdict}" in agent.err
    assert [facts["ranks"] for facts in agent.facts] == [[0, 1]] * 2
    assert (lab.folder / "log").read_text() == ("" if "kill" in fault else "kept")


def test_an_exit_that_was_caught_is_no_failure(lab):
    body = """
        try:
            sys.exit(3)
        except SystemExit as exit:
            assert exit.code == 3
        everyones(rank)
    """
    flags = ("--mode", "per-device", "--nproc-per-node", 2, *STARTS["wrapped"])
    lab.meshrun(*flags, lab.script(UNMODIFIED + body)).exits(0)


def test_jaxs_preemption_sync_point_stops_every_process_at_one_step(lab):
    body = """
        for step in range(10**4):
            everyones(step)
            if multihost_utils.reached_preemption_sync_point(step):
                cues.tell(step=step)
                break
            if step == 2:
                print("ready")
    """
    lab.serve()
    a, b = lab.agents(lab.script(UNMODIFIED + body))
    a.wait_for("ready"), b.wait_for("ready")
    b.signal(signal.SIGTERM)
    [first], [second] = a.wait_for_facts(1), b.exits(143).facts
    assert first["step"] == second["step"] > 2


def test_jax_is_started_by_the_worker_and_never_by_its_template(lab):
    lab.library("eager", "import jax, os; jax.devices(); PID = os.getpid()")
    script = lab.script("import jax, os, eager; print(eager.PID == os.getpid())")
    agent = lab.meshrun("--preload", "eager", script).exits(0)
    assert (agent.out, "not sharing" in agent.err) == ("True\n", False)


def test_a_script_that_imports_both_frameworks_needs_the_flag(lab):
    lab.meshrun(lab.script("import torch, jax")).is_refused("Give --runtime")


def test_jax_must_not_have_started_before_init(lab):
    script = lab.script("import jax, meshcoord; jax.devices(); meshcoord.init()")
    agent = lab.meshrun("--mode", "per-device", "--nproc-per-node", 2, script).exits(1)
    assert "Call meshcoord.init() before jax.devices()" in agent.err


def test_ranks_that_ask_for_different_meshes_are_named(lab):
    script = lab.script("""
        import os, jax, meshcoord
        meshcoord.init(mesh="a=2,b=1" if os.environ["RANK"] == "0" else "a=1,b=2")
    """)
    agent = lab.meshrun("--mode", "per-device", "--nproc-per-node", 2, script).exits(1)
    assert "ranks disagree on 'init()': rank 1 differs from rank 0 in mesh" in agent.err


def test_one_rank_alone_can_restart_the_job(lab):
    script = lab.script("""
        import cues, jax, meshcoord, meshcoord._session
        meshcoord._session._RESTART_SECONDS = 0.1
        s = meshcoord.init()
        if s.mode == "per-device":
            s.restart(mode="spmd") if s.rank == 0 else cues.wait("never")
    """)
    flags = ("--mode", "per-device", "--nproc-per-node", 2, "--shutdown-timeout", 10**6)
    assert "generation 1: mesh dp=2, spmd" in lab.meshrun(*flags, script).exits(0).err


@pytest.mark.parametrize(
    ("first", "devices"),
    [("", 3), ("jax.config.update('jax_num_cpu_devices', 2); jax.distributed.initialize()", 2)],
)
def test_a_script_has_the_planned_cpu_devices_unless_it_sets_its_own(lab, first, devices):
    script = lab.script(f"import jax\n{first}\nprint(jax.device_count())")
    assert lab.meshrun("--devices-per-host", 3, script).exits(0).out == f"{devices}\n"


@pytest.mark.ecosystem
def test_init_works_under_torchrun(lab):
    script = lab.script("""
        import jax, meshcoord
        session = meshcoord.init()
        with open(f"rank-{session.rank}", "w") as file:
            file.write(f"{session.mode} {session.coords} {session.mesh.size}")
    """)
    flags = ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    lab.start(BIN / "torchrun", *flags, script).exits(0)
    assert (lab.folder / "rank-1").read_text() == "per-device {'dp': 1} 2"


@pytest.mark.ecosystem
def test_the_example_learns_the_same_on_two_hosts_as_alone(lab):
    def losses(process):
        return [float(loss) for loss in re.findall(r"loss (\S+)", process.exits(0).out)]

    example = ROOT / "examples/jax_mlp.py"
    lab.serve()
    a, _ = lab.agents("--devices-per-host", 2, "--mesh", "dp=2,tp=2", example)
    together, alone = losses(a), losses(lab.python(example))
    assert together == pytest.approx(alone, abs=1e-3)
    assert alone[-1] < alone[0] / 2
