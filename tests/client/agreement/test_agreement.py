"""`agree()` and `decide()`, across two agents."""

import signal

import pytest

pytestmark = pytest.mark.frameworks(False)

PRELUDE = """
        import os, random, cues, meshcoord
        s = meshcoord.init(groups=False)

        def attempt(call):
            try:
                cues.tell(value=call())
            except Exception as error:
                cues.tell(kind=type(error).__name__, error=str(error), **vars(error))
"""


def run(lab, body, *flags):
    lab.serve()
    a, b = lab.agents("--no-warm", "--nproc-per-node", 2, *flags, lab.script(PRELUDE + body))
    facts = a.exits(0).facts + b.exits(0).facts
    by_rank = [[f for f in facts if f["rank"] == rank] for rank in range(4)]
    return [[{k: v for k, v in f.items() if k != "rank"} for f in told] for told in by_rank]


def test_every_rank_is_told_the_minority_and_the_keys(lab):
    body = """
        config = {"names": {"x", "y", "z"}, "optimizer": {"rate": 0.1, "key": "hunter2"}}
        attempt(lambda: s.agree("config", config))
        if s.rank == 0:
            config["optimizer"]["key"], config["extra"] = "hunter3", 1
        attempt(lambda: s.agree("config", config))
        attempt(lambda: s.agree("odd", object() if s.rank == 3 else 1))
    """
    told = run(lab, body)
    assert all(each[:2] == told[0][:2] for each in told)
    same, different, broken = told[0]
    assert same == {"value": None}
    assert different == {
        "kind": "Disagreement",
        "error": "ranks disagree on 'config': "
        "rank 0 differs from ranks 1-3 in extra, optimizer.key.",
        "ranks": [0],
        "keys": ["extra", "optimizer.key"],
    }
    assert "rank 3 had a value that can't be compared" in broken["error"]


def test_a_function_that_raises_or_dies_holds_no_one_up_and_decides_nothing(lab):
    body = """
        if s.generation == 0:
            for pick in (lambda: 1 / 0, lambda: {1}, lambda: "x" * 2**20):
                attempt(lambda: s.decide("seed", pick))
            s.barrier()
            s.decide("seed", lambda: os.kill(os.getpid(), 9))
        attempt(lambda: s.decide("seed", lambda: "x" * (2**20 - 2))[:3])
    """
    first, *_, last = run(lab, body, "--max-restarts", 1)
    assert [told.get("kind") for told in first] == [
        "ZeroDivisionError",
        "UsageError",
        "UsageError",
        None,
    ]
    assert [told.get("kind") for told in last] == ["DecisionFailed"] * 3 + [None]
    assert (
        last[0]["error"] == "decide(seed) failed: rank 0 raised ZeroDivisionError: division by zero"
    )
    assert first[3] == last[3] == {"value": "xxx"}


def test_a_value_is_picked_once_and_outlasts_generations_and_coordinators(lab):
    body = """
        def pick():
            print("picking")
            return (random.random(), None)

        cues.tell(seed=s.decide("seed", pick))
        if s.generation == 0:
            cues.wait("the coordinator is down")
            s.agree("across the gap", 1)
            raise SystemExit(1)
    """
    coordinator = lab.serve()
    a, b = lab.agents("--no-warm", "--max-restarts", 1, lab.script(PRELUDE + body))
    a.wait_for_facts(1), b.wait_for_facts(1)
    coordinator.signal(signal.SIGKILL)
    coordinator.exits(-signal.SIGKILL)
    lab.cue("the coordinator is down")
    lab.serve()
    seeds = [facts["seed"] for facts in a.exits(0).facts + b.exits(0).facts]
    assert seeds == [seeds[0]] * 4
    assert (a.out + b.out).count("picking") == 1


def test_a_world_of_one_needs_no_coordinator(lab):
    body = """
        s.agree("anything", 1)
        cues.tell(values=[s.decide("seed", lambda: value) for value in (1, 2)])
    """
    assert lab.python(lab.script(PRELUDE + body)).exits(0).facts[0]["values"] == [1, 1]
