"""Random states and loops, with crashes at random steps, end as an undisturbed run does."""

import collections
import dataclasses
import io
import random

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.snapshots.comparing import Holder, shown
from tests.support.one_process import Crash, restored, run

pytestmark = pytest.mark.torch

STEPS = 6


@dataclasses.dataclass
class Box:
    first: object
    second: object


# Each makes a value from a number.
LEAVES = [
    lambda n: n,
    lambda n: None if n % 2 else str(n),
    lambda n: torch.full((n % 3, 2), float(n)),
    lambda n: torch.arange(6.0).view(2, 3).T.bfloat16() + n,
    lambda n: torch.tensor(n),
    lambda n: numpy.full(2, n / 3),
    lambda n: bytes([n]),
    lambda n: {n, n + 8},
    lambda n: random.Random(n),
    lambda n: torch.Generator().manual_seed(n),
    lambda n: numpy.random.default_rng(n),
]
# And these from two others.
CONTAINERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: {"a": a, 1: b},
    lambda a, b: collections.OrderedDict(b=b, a=a),
    lambda a, b: collections.defaultdict(list, a=a, b=b),
    lambda a, b: collections.deque([a, b], maxlen=3),
    Box,
]
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    lambda parameters: torch.optim.Adam(parameters, torch.tensor(0.1), foreach=False),
    lambda parameters: torch.optim.Rprop(parameters),
    lambda parameters: torch.optim.NAdam(parameters),
]


def recipes(leaves, containers):
    """A recipe is the index of a leaf, or that of a container and its children's recipes."""
    kinds = st.integers(0, containers - 1)
    return st.recursive(st.integers(0, leaves - 1), lambda r: st.tuples(kinds, r, r), max_leaves=5)


def made_from(recipe, number):
    if isinstance(recipe, int):
        return LEAVES[recipe](number)
    kind, *children = recipe
    return CONTAINERS[kind](*(made_from(each, number + n) for n, each in enumerate(children)))


def use(value, number):
    """Change a value in place, as training might. It returns the numbers that it has drawn."""
    match value:
        case torch.Tensor() | numpy.ndarray():
            value += 1
        case random.Random() | numpy.random.Generator():
            return value.random()
        case torch.Generator():
            return torch.rand((), generator=value).item()
        case collections.deque() | list():
            value.append(number)
            return sum(use(each, number) for each in value)
        case dict() if value and number % 3 == 0:
            del value[next(iter(value))]
        case dict() | tuple() | Box():
            held = vars(value) if isinstance(value, Box) else value
            return sum(use(e, number) for e in (held.values() if isinstance(held, dict) else held))
    return 0


RECIPES = recipes(len(LEAVES), len(CONTAINERS))
KEYS = st.sampled_from("xyz")
ACTIONS = st.one_of(
    st.tuples(st.just("set"), st.booleans(), KEYS, RECIPES),
    st.tuples(st.sampled_from(["delete", "alias"]), st.booleans(), KEYS, KEYS),
    st.just(("add a group", False, "", "")),
)


@dataclasses.dataclass
class Loop:
    start: dict
    optimizer: int
    # For each step.
    actions: list

    def state(self, rank):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
        for number, parameter in enumerate(model.parameters()):
            parameter.data = torch.linspace(-1, number, parameter.numel()).view_as(parameter)
        optimizer = OPTIMIZERS[self.optimizer](model[:2].parameters())
        loose, held = ({k: made_from(r, rank) for k, r in self.start.items()} for _ in range(2))
        state = {"model": model, "optimizer": optimizer, "loose": loose, "object": Holder(**held)}
        return state | {"data": torch.Generator().manual_seed(rank)}

    def step(self, worker, state, step):
        model, optimizer = state["model"], state["optimizer"]
        for action, is_held, key, other in self.actions[step - 1]:
            values = state["object"].held if is_held else state["loose"]
            if action == "set":
                values[key] = made_from(other, step)
            elif action == "delete":
                values.pop(key, None)
            elif action == "alias" and other in values:
                values[key] = values[other]
            elif action == "add a group" and len(optimizer.param_groups) == 1:
                optimizer.add_param_group({"params": model[2].parameters()})
        drawn = sum(
            use(v, step) for d in (state["loose"], state["object"].held) for v in d.values()
        )
        model.zero_grad()
        model(torch.rand(4, 2, generator=state["data"])).add(drawn).square().mean().backward()
        model[0].weight.grad = worker.total(model[0].weight.grad).clone()
        optimizer.step()


LOOPS = st.builds(
    Loop,
    st.dictionaries(KEYS, RECIPES),
    st.integers(0, len(OPTIMIZERS) - 1),
    st.lists(st.lists(ACTIONS, max_size=2), min_size=STEPS, max_size=STEPS),
)
# By step: the rank that fails, and when.
FAULTS = st.dictionaries(
    st.integers(1, STEPS),
    st.tuples(st.integers(0, 1), st.sampled_from(["before", "after", "in process", "host"])),
    min_size=1,
    max_size=2,
)


def ending(loop, hosts, faults, every):
    ends, struck = {}, collections.defaultdict(set)

    def script(worker):
        state = loop.state(worker.rank)
        step = kept.step if (kept := worker.restore(state)) else 0
        if not kept:
            worker.snapshot(0, state)
        while (step := step + 1) <= STEPS:
            loop.step(worker, state, step)
            rank, when = faults.get(step, (0, "")) if step not in struck[worker.rank] else (0, "")
            struck[worker.rank].add(step)
            is_struck = rank % worker.world_size == worker.rank
            is_due = step % every == 0 or when == "host"
            if is_due and not (is_struck and when in ("before", "in process")):
                worker.snapshot(step, state)
            # As with torch.load, an optimizer in this process can't lose a group again.
            if when == "in process" and len(state["optimizer"].param_groups) == 1:
                step = worker.restore(state).step
            elif when == "host" and len(hosts) > 2 and all(h.is_alive for h in worker.job.hosts):
                worker.lose_host(worker.job.coordinator.job.plan.slots[rank].host)
            elif when:
                worker.barrier()
                if is_struck:
                    raise Crash
                worker.barrier()
        ends[worker.rank] = shown(state)

    job = run(script, hosts, nnodes=min(2, len(hosts)), spares=len(hosts) // 3)
    assert job.has_succeeded
    assert "no snapshot restored" not in job.said
    return ends


@settings(max_examples=25)
@given(LOOPS, st.sampled_from(["a", "abc"]), FAULTS, st.integers(1, 2))
def test_training_ends_as_if_nothing_had_happened(loop, hosts, faults, every):
    assert ending(loop, hosts, faults, every) == ending(loop, hosts[:2], {}, STEPS)


@settings(max_examples=40)
@given(RECIPES, RECIPES)
def test_an_object_gets_what_torch_load_would_give_it(first, later):
    def train(state):
        state["object"].held["value"] = made_from(later, 5)

    old, new, _ = restored(lambda: {"object": Holder(value=made_from(first, 0))}, train)
    torch.save(old["object"].state_dict(), file := io.BytesIO())
    peer = Holder(**torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert shown(new["object"]) == shown(peer)
