"""What has been compiled outlives a restart and, if that is asked for, reaches a spare."""

import os
import signal

import pytest

from tests.support.harness import needs_jax, wait_until

pytestmark = pytest.mark.faults

# It tells how many of its functions it has had to compile, and what they give.
JAX = """
    import os, time, cues, jax, numpy
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from meshcoord._runtimes.jax import executables

    if os.environ.get("AS_GPU"):
        executables._INDEPENDENT = ()
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
    jax.distributed.initialize()
    sharded = NamedSharding(Mesh(numpy.array(jax.devices()), "x"), PartitionSpec("x"))
    rows = jax.jit(lambda: jax.random.normal(jax.random.key(0), [4]), out_shardings=sharded)()
    total = float(jax.jit(lambda rows: jax.numpy.tanh(rows).sum())(rows))
    compiled = events.count("compile_requests_use_cache") - events.count("cache_hits")
    cues.tell(compiled=compiled, total=total, pid=os.getpid())
    time.sleep(600)
"""
TORCH = """
    import os, time, cues, torch
    from torch._dynamo.utils import counters

    total = torch.compile(lambda x: x.tanh().sum())(torch.arange(4.0)).item()
    cues.tell(compiled=counters["inductor"]["fxgraph_cache_miss"], total=total)
    torch.optim.SGD([torch.ones(1)]).step(), time.sleep(600)
"""


def newest(agents, count):
    return [agent.wait_for_facts(count)[-1] for agent in agents]


@needs_jax
@pytest.mark.parametrize(
    ("hosts", "as_gpu", "compiled_again"),
    # On CPUs each process has keys of its own, so only those of one host have just the same.
    [("ab", "", 0), ("a", "1", 0), ("ab", "1", 2)],
    ids=["on CPUs", "on GPUs, if all have the same", "on GPUs, if they don't"],
)
def test_what_jax_compiles_again_after_a_restart(lab, hosts, as_gpu, compiled_again):
    lab.serve()
    flags = ("--max-restarts", 1, "--nproc-per-node", 2 // len(hosts), lab.script(JAX))
    agents = [lab.agent(h, *flags, nnodes=len(hosts), env={"AS_GPU": as_gpu}) for h in hosts]

    def told(times):
        wait_until(lambda: sum(len(agent.facts) for agent in agents) == 2 * times)
        return list({f["rank"]: f for agent in agents for f in agent.facts}.values())

    os.kill((first := told(1))[0]["pid"], signal.SIGKILL)
    assert [each["compiled"] for each in first + told(2)] == [2, 2, *[compiled_again] * 2]
    assert len({each["total"] for each in first + told(2)}) == 1


@needs_jax
def test_a_spare_gets_jaxs_executables(lab):
    lab.serve("--host-timeout", 2)
    flags = ("--max-restarts", 3, "--share-compile-cache", "--spares", 1, lab.script(JAX))
    caches = {"TORCHINDUCTOR_CACHE_DIR": "none", "TMPDIR": str(lab.folder)}
    a, b, c = (
        lab.agent(host, *flags, env=caches | {"TRITON_CACHE_DIR": f"{lab.folder}/{host}"})
        for host in "abc"
    )
    first = newest([a, b], 1)
    # Executables come last in a round of fetching. The second marker comes in a later round.
    for marker in ("first", "second"):
        lab.write(f"b/{marker}", "it has come")
        wait_until((lab.folder / "c" / marker).exists)
    b.signal_all(signal.SIGKILL)
    [second] = newest([c], 1)
    assert (second["total"], second["compiled"]) == (first[0]["total"], 0)


@pytest.mark.long
def test_a_spare_gets_inductors_cache(lab):
    lab.serve("--host-timeout", 2)
    flags = ("--max-restarts", 1, "--share-compile-cache", "--spares", 1, lab.script(TORCH))
    folders = {host: lab.folder / host for host in "ab"}
    a, b = (
        lab.agent(host, *flags, nnodes=1, env={"TORCHINDUCTOR_CACHE_DIR": str(folder)})
        for host, folder in folders.items()
    )
    [first] = newest([a], 1)
    lab.write("a/marker", "it has come")
    wait_until((folders["b"] / "marker").exists)
    a.signal_all(signal.SIGKILL)
    [second] = newest([b], 1)
    assert (first["compiled"], second["compiled"], second["total"]) == (1, 0, first["total"])


@pytest.mark.frameworks(False)
def test_a_file_that_a_crash_has_cut_short_stays_while_another_rank_is_slow_to_stop(lab):
    script = lab.script("""
        import os, signal, time, meshcoord
        session = meshcoord.init(groups=False)
        session.step(1), signal.signal(signal.SIGTERM, lambda *_: time.sleep(600))
        session.barrier()
        if session.rank == 1:
            open("a/cut.so", "wb", 0).write(b"half"), os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    """)
    lab.serve(), lab.write("a/earlier", "whole")
    flags = ("--max-restarts", 1, "--nproc-per-node", 2, "--share-compile-cache", "--spares", 1)
    for host in "ab":
        folder = {"TORCHINDUCTOR_CACHE_DIR": str(lab.folder / host)}
        lab.agent(host, *flags, script, nnodes=1, env=folder)
    lab.status(until=lambda status: status["phase"] == "restarting")
    lab.write("a/marker", "it has come")
    wait_until((lab.folder / "b/marker").exists)
    assert not (lab.folder / "b/cut.so").exists()
