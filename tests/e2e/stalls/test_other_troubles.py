"""A hang at the exit, NaN, a mismatch that aborts, and a loader that stalls."""

import re

import pytest

from tests.support.harness import needs_jax

pytestmark = pytest.mark.faults

TRAINS = """
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 100))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    def train(batch, scale=lambda loss: loss):
        optimizer.zero_grad(), scale(model(batch).square().mean()).backward(), optimizer.step()
"""


@pytest.mark.frameworks(False)
def test_an_exit_that_does_nothing_is_ended_and_one_that_works_is_not(lab):
    script = lab.script("""
        import atexit, os, sys, time
        def upload():
            began = time.monotonic()
            while sys.argv[1] == "works" and time.monotonic() < began + 8:
                pass
            sys.argv[1] == "works" or time.sleep(600)
        if os.environ["RANK"] == "0":
            atexit.register(upload)
        class Uploader:
            def __del__(self, sleep=time.sleep):
                sleep(600)
        if (os.environ["RANK"], sys.argv[1]) == ("0", "is destroyed"):
            atexit.unregister(upload)
            uploader = Uploader()
    """)
    flags = ("--nproc-per-node", 2, "--hang-timeout", 3, script)
    hangs, late, works = (lab.meshrun(*flags, how) for how in ("hangs", "is destroyed", "works"))
    assert "the exit of rank 0, in teardown" in late.exits(1).err
    assert "the exit of rank 0 on host" in hangs.exits(1).err
    assert "past the end of its script, at train.py:6 in upload" in hangs.err
    works.exits(0)


@pytest.mark.long
def test_an_exit_that_hangs_is_reported(launch):
    body = "import atexit; dist.destroy_process_group(); RANK or atexit.register(load_batch)"
    agent = launch("job", body, hosts="ab")
    agent.wait_for("stuck: .* exit of rank 0 on host a, past the end of its script, at train.py:5")


def test_the_rank_whose_loss_was_the_first_nan_is_named_and_no_overflow_is(lab, launch):
    body = f"""{TRAINS}
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    scaler.scale(model(torch.full((1, 4), 1e6)).square().mean()).backward()
    for step in range(1, 11):
        batch = torch.full((1, 4), float("nan") if (RANK, step) == (1, 7) else 1.0)
        optimizer.zero_grad()
        torch.autograd.backward([torch.ones((), requires_grad=True), model(batch).sum()])
        optimizer.step()
    """
    message = "the loss became NaN or infinite in step 7, first for rank 1 on host b"
    assert launch("job", body, hosts="ab").exits(0).err.count(f"warning: {message}") == 1
    assert lab.status()["non_finite"] == {
        "step": 7,
        "ranks": [1],
        "hosts": ["b"],
        "message": message,
    }
    assert lab.ask("events", "job").exits(0).out.count("non_finite") == 1


def test_a_mismatch_that_aborts_is_told_by_both_sides_on_one_screen(launch):
    body = f"""{TRAINS}
    for step in range(9 if RANK == 1 else 10):
        train(torch.ones(1, 4))
    dist.all_reduce(torch.ones(1))
    """
    said = launch("job", body, ranks=2).exits(134).err
    assert "suspects       ranks 0-1" in said
    assert "rank 1 in all_reduce at train.py:15, after 9 steps" in said
    assert "rank 0 in the backward pass at train.py:11, after 9 steps" in said
    assert ("rank 0: lost a peer" in said, "Traceback" in said) == (True, False)


def test_ranks_at_one_collective_are_one_side_and_an_outsider_clears_none_of_them(launch):
    body = """
        group = dist.new_group([0, 1])
        RANK == 2 or dist.all_reduce(torch.ones(8 + 4000 * RANK), group=group)
        dist.barrier()
    """
    said = launch("job", body, ranks=3).exits(134).err
    assert "ranks 0-1 in all_reduce at" in said
    assert "suspects       ranks 0-2" in said


def test_the_sides_of_a_mismatch_in_one_helper_are_told_by_its_callers(launch):
    body = """
        def average(size):
            dist.all_reduce(torch.ones(size))
        for step in range(5 - (RANK == 1)):
            average(4096)
        average(1)
    """
    said = launch("job", body, ranks=3).exits(134).err
    assert "rank 1 in all_reduce at train.py:9 from train.py:12, after 0 steps; " in said
    assert "ranks 0, 2 in all_reduce at train.py:9 from train.py:11, after 0 steps" in said


def test_a_rank_with_an_asynchronous_call_behind_it_has_a_place_and_says_so(launch):
    body = """
        handle = dist.broadcast(one, 0, async_op=True)
        RANK and dist.all_reduce(torch.ones(4096))
        dist.all_reduce(one)
    """
    said = launch("job", body).exits(134).err
    assert "rank 0 in all_reduce at train.py:10, after 0 steps and an asynchronous call" in said
    assert "rank 1 in all_reduce at train.py:9, after 0 steps and an asynchronous call" in said


def test_the_signals_of_faults_are_left_to_the_scripts_libraries(launch):
    """A JVM raises SIGSEGV as it works. faulthandler would take its handler away at the exit."""
    body = "import faulthandler; dist.barrier(); print(faulthandler.is_enabled())"
    assert launch("job", body, ranks=2).exits(0).out == "False\nFalse\n"


def test_a_rank_whose_loader_stalls_in_steps_that_are_not_usually_timed_is_named(launch):
    body = f"""{TRAINS}
    class Rows(list):
        def __getitem__(self, index):
            time.sleep(0.2 if RANK and index % 4 == 2 else 0.01)
            return torch.ones(4)
    for batch in torch.utils.data.DataLoader(Rows(range(10**4))):
        train(batch)
    """
    launch("job", body).wait_for("rank 1 on host a is slow at times, mostly in loading data")


@needs_jax
def test_a_jax_rank_that_computes_alone_waits_for_no_other(lab):
    script = lab.script("""
        import cues, jax, numpy, time
        jax.distributed.initialize()
        train = jax.jit(lambda x: x + 1)
        work = jax.jit(lambda x: jax.pure_callback(lambda x: time.sleep(7) or x, x, x) @ x)
        x = [train(numpy.ones((512, 512), "f")) for _ in range(5)][-1]
        if jax.process_index() == 0:
            numpy.array(work(x))
            own = jax.sharding.Mesh(jax.local_devices(), "d")
            x = jax.device_put(x, jax.NamedSharding(own, jax.sharding.PartitionSpec()))
            float(work(x)[0, 0]), open("done", "w")
        cues.wait("done")
    """)
    lab.serve()
    [agent.exits(0) for agent in lab.agents("--hang-timeout", 3, script)]


@needs_jax
def test_a_jax_backend_that_has_been_cleared_is_not_started_again(lab):
    script = lab.script("""
        import jax, jax.extend, time
        jax.jit(lambda x: x + 1)(1.0), jax.extend.backend.clear_backends()
        time.sleep(4)
        jax.distributed.initialize()
    """)
    lab.meshrun(script).exits(0)


@needs_jax
def test_jaxs_steps_are_counted_though_a_dead_librarys_function_had_the_same_id(lab):
    script = lab.script("""
        import jax
        dead = set()
        for _ in range(20):
            (helper := jax.jit(jax.numpy.negative))(1.0), helper(1.0), dead.add(id(helper))
        del helper
        made = [jax.jit(lambda state: state + 1) for _ in range(200)]
        train = next(each for each in made if id(each) in dead)
        for _ in range(11):
            train(1.0)
    """)
    lab.serve()
    lab.agent("a", script, nnodes=1).exits(0)
    assert lab.status()["progress"]["step"] >= 10


def test_a_mismatch_is_never_placed_at_a_collective_that_has_ended(launch):
    """DDP broadcasts its buffers from C++, and DTensor's collectives are made there too."""
    buffers = """
        model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(8))
        for step in range(5 + RANK):
            loss = model(torch.randn(4, 8)).sum()
            loss.backward()
        dist.broadcast(torch.ones(1000), 0)
    """
    tensors = """
        from torch.distributed.tensor import DTensor, Partial, init_device_mesh
        mesh = init_device_mesh("cpu", (2,))
        dist.barrier(), dist.monitored_barrier()
        unawaited = dist.all_reduce(one, async_op=True)
        DTensor.from_local(torch.ones(4 + 400 * RANK), mesh, [Partial()]).full_tensor()
    """
    first, second = launch("buffers", buffers), launch("tensors", tensors)
    assert "rank 1 at train.py:10" in first.exits(134).err
    assert not re.search(r"in (\w*barrier|all_reduce) at", second.exits(134).err)
