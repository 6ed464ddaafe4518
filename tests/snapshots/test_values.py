"""What a state may hold, and that it comes back as it was kept."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import io
import pathlib
import random
import threading
import weakref

import numpy
import pytest
import torch

from meshcoord import SnapshotMismatch, UsageError
from tests.snapshots.comparing import Holder, shown
from tests.support.one_process import restored, run

pytestmark = pytest.mark.torch

Pair = collections.namedtuple("Pair", "one other")
Phase = enum.Enum("Phase", "WARM_UP DECAY")


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    losses: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Best:
    loss: float


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Window(list):
    pass


class Meter:
    def __init__(self):
        self.total = 0


def window():
    made = Window([1, 2])
    made.limit = 7
    return made


def local_class():
    @dataclasses.dataclass
    class Local:
        number: int

    return Local(1)


def drawn(generator, draw):
    draw(generator)
    return generator


VALUES = {
    "scalars": lambda: [None, True, 2**80, -0.0, float("nan"), 2j, "é\ud800"],
    "keys": lambda: {0: 1, "0": 2, (1, ("a", None)): 3, b"x": 4, Phase.DECAY: 5, numpy.int64(6): 6},
    "deque": lambda: {"window": collections.deque([1, 2], maxlen=3)},
    "deque of tensors": lambda: collections.deque([torch.ones(2)], maxlen=2),
    "defaultdict": lambda: [collections.defaultdict(list, a=[1])],
    "Counter": lambda: collections.Counter("abb"),
    "OrderedDict": lambda: collections.OrderedDict(b=1, a=2),
    "subclasses": lambda: [Attributes(a=1), window(), Pair(1, (b"x", bytearray(2)))],
    "sets": lambda: [{1, "a"}, frozenset([(1, 2)])],
    "dataclasses": lambda: [Progress(2, [0.5]), Best(0.1), local_class()],
    "the script's own class": lambda: [Meter()],
    "namespace": lambda: argparse.Namespace(folder=pathlib.Path("a/b"), phase=Phase.WARM_UP),
    "standard types": lambda: [
        *(range(1, 9, 2), slice(3), decimal.Decimal("0.1"), array.array("h", [1, 2])),
        *(datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1)),
    ],
    "torch's types": lambda: [torch.Size([1, 2]), torch.bfloat16, torch.device("cpu")],
    "numpy": lambda: [numpy.full((3, 2), 3, ">i2").T, numpy.float32(2), numpy.zeros((0, 2))],
    "tensors": lambda: [torch.nn.Parameter(torch.ones(2)), torch.ones(2).to(torch.float8_e4m3fn)],
    "sparse": lambda: [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
    "quantized": lambda: torch.quantize_per_tensor(torch.rand(4), 0.1, 3, torch.quint8),
    "generators": lambda: [
        drawn(random.Random(1), lambda each: each.gauss(0, 1)),
        drawn(torch.Generator(), lambda each: torch.rand(3, generator=each)),
        drawn(numpy.random.default_rng(1), lambda each: (each.random(), each.spawn(2))),
        drawn(numpy.random.RandomState(1), lambda each: each.randn()),
    ],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", VALUES)
def test_a_value_that_appears_in_training_comes_back_as_it_was_kept(name):
    def train(state):
        state["loose"], state["object"].held["value"] = VALUES[name](), VALUES[name]()

    old, new, job = restored(lambda: {"loose": None, "object": Holder()}, train)
    assert shown(new) == shown(old)
    assert not job.warnings


def test_the_scripts_own_objects_are_filled_and_not_replaced():
    def made():
        window, counts = collections.deque(maxlen=2), collections.defaultdict(lambda: 5)
        generators = random.Random(), torch.Generator(), numpy.random.default_rng()
        own = [window, counts, Progress(), Meter(), torch.zeros(2), numpy.zeros(2), *generators]
        firsts.append(list(own))
        return {"own": own, "schedule": made, "file": io.BytesIO()}

    def train(state):
        window, counts, progress, meter, tensor, ndarray, *_ = state["own"]
        window.extend("abc"), state["file"].write(b"abc")
        counts["a"], progress.epoch, meter.total, tensor[0], ndarray[0] = 1, 2, 3, 4, 5

    firsts = []
    old, new, _ = restored(made, train)
    assert shown(firsts[1]) == shown(old["own"])
    assert list(map(id, new["own"])) == list(map(id, firsts[1]))
    assert (new["file"].getvalue(), new["schedule"]) == (b"abc", made)


def test_what_training_has_deleted_or_reshaped_stays_so():
    def made():
        pending = {name: torch.ones(2) for name in "abc"}
        queue = [torch.ones(2), torch.ones(2)]
        return {"warm-up": 1, "pending": pending, "queue": queue, "history": torch.ones(1)}

    def train(state):
        del state["warm-up"], state["pending"]["b"], state["queue"][0]
        state["history"] = torch.arange(3.0)

    old, new, job = restored(made, train)
    assert shown(new) == shown(old)
    assert not job.warnings


def test_memory_that_was_shared_only_at_the_start_is_left_alone():
    def made():
        data, model, both = torch.arange(8.0).view(4, 2), torch.nn.Linear(2, 2), []
        datasets.append(data)
        model.register_buffer("first", shared := torch.zeros(2))
        model.register_buffer("second", shared)
        lists, same = dict.fromkeys("ab", both), torch.zeros(2)
        state = {"best": model.weight.data, "model": model, "loader": Holder(batch=data[0])}
        return state | {"row": data[1], "lists": lists, "same": [same, same.numpy()]}

    def train(state):
        model = state["model"]
        state["best"], model.second = model.weight.data + 1, model.second + 1
        state["loader"].held["batch"], state["row"] = datasets[0][2], datasets[0][3]
        state["lists"]["b"], state["same"][1] = [1], numpy.ones(2, "f4")

    datasets = []
    old, new, _ = restored(made, train)
    assert shown(new) == shown(old)
    assert datasets[1].equal(datasets[0])


def test_what_training_has_replaced_is_left_alone_if_the_script_still_has_it():
    def made():
        others.append([[{"length": 1}, {"length": 2}], [Progress(), Progress(1)], torch.zeros(2)])
        stages, records, hidden = others[-1]
        return {"stage": stages[0], "nested": [records[0]], "hidden": hidden}

    def train(state):
        stages, records, hidden = others[0]
        state["stage"], state["nested"][0], state["hidden"] = stages[1], records[1], hidden + 1

    others = []
    old, new, job = restored(made, train)
    assert (shown(new), shown(others[1])) == (shown(old), shown(others[0]))
    assert job.warnings[0].endswith("are as they were: stage, nested.0, hidden")


def test_a_parameter_whose_data_was_replaced_and_a_tensor_that_the_state_has_a_copy_of():
    def made():
        first, average = torch.ones(2), torch.zeros(2)
        others.append([first, torch.nn.Parameter(first), average])
        return {"parameter": others[-1][1], "average": average}

    def train(state):
        _, parameter, average = others[0]
        parameter.data, state["average"] = parameter.data + 1, average.add_(4).clone()

    others = []
    old, new, job = restored(made, train)
    assert (shown(new), shown(others[1]), job.warnings) == (shown(old), shown(others[0]), [])
    assert (new["parameter"] is others[1][1], new["average"] is others[1][2]) == (True, False)


def test_a_variable_that_training_binds_anew_is_restored_in_place():
    def script(worker):
        weights, seen = torch.zeros(2), []
        state = {"weights": weights, "seen": seen}
        if worker.restore(state):
            assert (weights.tolist(), seen) == ([1, 1], ["a"])
        else:
            state["weights"], state["seen"] = weights, seen = weights + 1, [*seen, "a"]
            worker.snapshot(1, state)
            worker.crash()

    assert run(script).record.generation == 1


def test_neither_call_keeps_the_scripts_memory_alive():
    def script(worker):
        state = {"models": [torch.nn.Linear(2, 2)], "new": None, "again": None}
        if not worker.restore(state):
            state["new"] = state["again"] = [torch.ones(2)]
            worker.snapshot(1, state)
            worker.crash()
        worker.snapshot(2, state)
        references = weakref.ref(state["models"][0].weight), weakref.ref(state["new"][0])
        del state
        assert [each() for each in references] == [None, None]

    gc.disable()
    try:
        assert run(script).has_succeeded
    finally:
        gc.enable()


def test_a_partials_arguments_and_a_tensors_attributes():
    def train(state):
        state["schedule"], state["tensor"].scale = functools.partial(pow, exp=2), 0.5

    _, new, _ = restored(
        lambda: {"schedule": functools.partial(pow, exp=1), "tensor": torch.ones(1)}, train
    )
    assert (new["schedule"](3), new["tensor"].scale) == (9, 0.5)


def test_one_lambda_isnt_taken_for_another():
    def script(worker):
        worker.restore(state := {"schedule": lambda step: step})
        state["schedule"] = lambda step: -step
        with pytest.raises(UsageError, match="schedule, which is a function that wasn't there"):
            worker.snapshot(1, state)

    assert run(script).has_succeeded


def test_what_shared_its_memory_when_it_was_kept_does_so_again():
    def train(state):
        ring, names, table = torch.zeros(3, 2), ["a"], numpy.zeros(4)
        state["object"].held |= {"row": ring[1], "ring": ring, "again": ring, "lists": [names] * 2}
        state["table"], state["tail"] = table, table[:1:-1]

    old, new, _ = restored(lambda: {"object": Holder()}, train)
    for state in (old, new):
        held = state["object"].held
        held["row"] += 1
        held["lists"][0].append("b")
        state["tail"][0] = 7
    assert shown(new) == shown(old)


def test_a_key_that_an_edit_has_added_is_left_and_named_unless_it_holds_weights():
    def script(worker):
        added = [{}, {"patience": 3}, {"head": torch.ones(2)}][worker.generation]
        state = {"config": {"rate": 1} | added}
        if kept := worker.restore(state):
            assert (kept.left, state["config"]) == (("config.patience",), {"rate": 1} | added)
        else:
            worker.snapshot(1, state)
        worker.crash()

    job = run(script, expected=[SnapshotMismatch])
    assert job.record.generation == 2
    assert "config.head is in the script's state" in job.record.outcome.message
    assert "It was not restarted" in job.record.outcome.message


def cycle():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [threading.Lock()], "value.0, which is a lock. Leaves must be"),
        (lambda: torch.utils.data.DataLoader([1]), "value, which is a DataLoader"),
        (lambda: {len: 1}, "value, which has a key that is a builtin_function_or_method."),
        (lambda: numpy.array([print]), "value, which is a numpy array of dtype object."),
        (lambda: torch.ones(1, device="meta"), "value, which is on device meta"),
        (cycle, "value.0.0, which is nested over 64 deep, or contains itself."),
        (lambda: collections.defaultdict(lambda: 0), "value, which is a defaultdict that wasn't"),
        (lambda: cycle, "value, which is a function that wasn't there when restore() was called"),
    ],
)
def test_what_cant_be_kept_is_refused_with_its_key_and_spends_no_restart(make, message):
    def script(worker):
        worker.restore({"value": None})
        worker.snapshot(1, {"value": make()})

    job = run(script, expected=[UsageError])
    assert f"snapshot() can't keep {message}" in job.record.outcome.message
    assert job.record.restarts == 0
