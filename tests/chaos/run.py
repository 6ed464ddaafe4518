"""Inject faults of mixed kinds into real training, one in each generation, and check each verdict.

python -m tests.chaos.run 100
"""

import contextlib
import itertools
import json
import signal
import sys
import tempfile
from pathlib import Path
from random import Random

import meshcoord
from tests.support.harness import Lab, wait_until

# What each fault should be called.
KINDS = {
    "raise": "exception",
    "exit": "exit",
    "return": "exit",
    "kill": "signal",
    "segfault": "signal",
    "sleep": "hang",
    "suspend": "hang",
    "kill host": "host_lost",
    "freeze host": "host_lost",
    "preempt host": "host_lost",
}
SCRIPTS = {
    "torch": """
        import torch, worker

        def total(session, array):
            torch.distributed.all_reduce(tensor := torch.tensor(array))
            return tensor.numpy()

        worker.train(total)
    """,
    "jax": """
        import jax, numpy, worker
        from jax.sharding import NamedSharding, PartitionSpec

        add = jax.jit(lambda rows: rows.sum(axis=0))

        def total(session, array):
            layout = NamedSharding(session.mesh, PartitionSpec("dp"))
            return numpy.asarray(add(jax.make_array_from_process_local_data(layout, array[None])))

        worker.train(total)
    """,
}
HOSTS, WORKERS, STEPS_BETWEEN = 2, 2, 6
FLAGS = (
    *("--nproc-per-node", WORKERS, "--mode", "per-device"),
    *("--max-restarts", 1000, "--hang-timeout", 5),
)


def schedule(kinds, random):
    """A fault's step is far enough from the last one's for every rank to have called step()."""
    return [
        (kind, random.randrange(HOSTS * WORKERS), STEPS_BETWEEN * number + random.randrange(2))
        for number, kind in enumerate(kinds, start=1)
    ]


def train(lab, runtime, faults, steps, job, say=lambda line: None):
    """The final loss, and a line for each verdict that was wrong."""
    lab.write("worker.py", Path(__file__).with_name("worker.py").read_text())
    lab.write("faults.json", json.dumps([faults, steps]))
    (lab.folder / "checkpoint.json").unlink(missing_ok=True)
    script, names = lab.script(SCRIPTS[runtime]), (f"host{n}" for n in itertools.count())
    agents, wrong = {}, []

    def add_host():
        name = next(names)
        agents[name] = lab.agent(name, *FLAGS, script, job=job, nnodes=HOSTS)
        return agents[name]

    for _ in range(HOSTS):
        add_host()
    with lab.client() as client:
        for generation, (kind, rank, _) in enumerate(faults):
            host = None
            if kind.endswith("host"):
                wait_until((lab.folder / f"due-{generation}").exists, f"generation {generation}")
                add_host().wait_for("as a spare")
                host, rank = client.status(job)["ranks"][rank]["host"], None
                strike(struck := agents.pop(host), kind)
            cause = verdict_on(client, job, generation)
            lab.cue(f"judged-{generation}")
            if kind == "freeze host":
                struck.signal_all(signal.SIGKILL)
            right = (cause["kind"], cause["rank"]) == (KINDS[kind], rank)
            line = f"{runtime}, {kind} {host or rank}: {cause['message']}"
            if not (right and host in (None, cause["host"])):
                wrong.append(line := f"WRONG: {line}")
            say(line)

    losses = {facts["loss"] for agent in agents.values() for facts in agent.exits(0).facts}
    [loss] = losses
    return loss, wrong


def strike(agent, kind):
    if kind == "kill host":
        agent.signal(signal.SIGKILL)
    else:
        agent.signal_all(signal.SIGSTOP if kind == "freeze host" else signal.SIGTERM)


def verdict_on(client, job, generation):
    def settled():
        with contextlib.suppress(meshcoord.NotFound):
            status = client.status(job)
            assert status["phase"] not in ("failed", "succeeded"), status["reason"]
            return status["generation"] > generation and client.why(job)

    why = wait_until(settled, f"the verdict on generation {generation}")
    assert why["generation"] == generation
    return why["cause"]


def storm(lab, runtime, kinds, seed, say=lambda line: None):
    """The wrong verdicts. Raises if the loss is not an undisturbed run's, or a process is left."""
    faults = schedule(kinds, Random(seed))
    steps = STEPS_BETWEEN * (len(faults) + 1)
    coordinator = lab.serve("--host-timeout", 4)
    expected, _ = train(lab, runtime, [], steps, "calm")
    loss, wrong = train(lab, runtime, faults, steps, "storm", say)
    assert loss == expected, f"the final loss is {loss}, and {expected} when undisturbed"
    coordinator.signal(signal.SIGTERM)
    wait_until(lambda: not lab.living(), "every process to end", lab.living)
    return wrong


def main(faults, seed=0):
    wrong = []
    for runtime in SCRIPTS:
        kinds = list(itertools.islice(itertools.cycle(KINDS), faults // len(SCRIPTS)))
        Random(seed).shuffle(kinds)
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.closing(Lab(Path(scratch))) as lab,
        ):
            wrong += storm(lab, runtime, kinds, seed, print)
    print(f"{faults - len(wrong)} of {faults} verdicts were right, and both losses were unchanged")
    sys.exit(len(wrong) > faults // 100)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
