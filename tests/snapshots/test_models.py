"""torch's modules and optimizers: what they gain in training, and what a resize does to them."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.ao import quantization

from meshcoord import SnapshotMismatch
from meshcoord._snapshots.torch import collectives, cuda_copies
from tests.snapshots.comparing import Holder, shown
from tests.support.one_process import restored, run

pytestmark = pytest.mark.torch


def step(state, width=2):
    state["optimizer"].zero_grad()
    state["model"](torch.arange(4.0 * width).view(4, width)).square().mean().backward()
    state["optimizer"].step()


def assert_go_on_alike(old, new, take_step=step):
    assert shown(new) == shown(old)
    take_step(old), take_step(new)
    assert shown(new) == shown(old)


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_whose_observers_take_their_shapes_in_the_first_step():
    def made():
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(2, 3), nn.Linear(3, 1))
        model.qconfig = quantization.get_default_qat_qconfig()
        model = quantization.prepare_qat(model)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    assert_go_on_alike(*restored(made, step)[:2])


def test_buffers_that_appear_grow_or_go():
    def made():
        model = nn.Linear(2, 2)
        for name, value in {"late": None, "growing": torch.ones(1), "gone": torch.ones(2)}.items():
            model.register_buffer(name, value)
        return {"model": model}

    def train(state):
        model = state["model"]
        model.late, model.growing, model.gone = torch.rand(2), torch.rand(3), None
        model.register_buffer("new", torch.rand(2))

    old, new, _ = restored(made, train)
    assert shown(new) == shown(old)


def test_a_group_of_parameters_that_training_has_added_and_unfrozen():
    def made():
        model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
        return {"optimizer": torch.optim.Adam(model[1].parameters()), "model": model}

    def train(state):
        first = state["model"][0].requires_grad_()
        state["optimizer"].add_param_group({"params": first.parameters(), "lr": 0.5})
        step(state)

    assert_go_on_alike(*restored(made, train)[:2])


def test_a_layer_that_training_has_added_gives_none_and_ends_nothing():
    def script(worker):
        state = {"model": nn.Sequential(nn.Linear(2, 2))}
        assert not worker.restore(state)
        if not worker.generation:
            state["model"].append(nn.Linear(2, 2))
            worker.snapshot(1, state)
            worker.crash()

    job = run(script)
    assert job.has_succeeded
    assert "model.1.weight is in the snapshot, but not in the script's state" in job.said


@pytest.mark.parametrize(
    ("width", "kind", "message"),
    [(3, "Adam", r"model.weight is float32 [3, 2] in the"), (2, "SGD", "is SGD in the script")],
)
def test_a_changed_script_ends_the_job_at_once(width, kind, message):
    def script(worker):
        model = nn.Linear(2, width if worker.generation else 2)
        optimizer = getattr(torch.optim, kind if worker.generation else "Adam")(model.parameters())
        worker.restore(state := {"model": model, "optimizer": optimizer})
        worker.snapshot(1, state)
        worker.crash()

    job = run(script, expected=[SnapshotMismatch])
    assert message in job.record.outcome.message
    assert job.record.generation == 1


@pytest.mark.parametrize("name", ["optimizer", "scheduler"])
def test_an_object_that_training_has_replaced_by_another_kind_gives_none(name):
    def script(worker):
        model, schedulers = nn.Linear(2, 2), torch.optim.lr_scheduler
        adam, sgd = torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters())
        state = {"optimizer": adam, "scheduler": schedulers.LinearLR(adam)}
        assert not worker.restore(state)
        if not worker.generation:
            state[name] = {"optimizer": sgd, "scheduler": schedulers.StepLR(adam, 1)}[name]
            worker.snapshot(1, state)
            worker.crash()

    job = run(script)
    assert job.has_succeeded
    assert f"step 1 can't be restored: {name} had become" in job.said


def test_an_optimizer_that_only_wraps_others():
    class Chained(torch.optim.Optimizer):
        def __init__(self, *inner):
            self.inner, self.param_groups = inner, [g for each in inner for g in each.param_groups]

        def state_dict(self):
            return [each.state_dict() for each in self.inner]

        def load_state_dict(self, state):
            for each, its in zip(self.inner, state, strict=True):
                each.load_state_dict(its)

    def made():
        model = nn.Linear(2, 2)
        inner = torch.optim.Adam(model.parameters())
        return {"model": model, "chained": Chained(inner)}

    old, new, _ = restored(made, lambda s: step(s | {"optimizer": s["chained"].inner[0]}))
    assert shown(new["chained"].state_dict()) == shown(old["chained"].state_dict())


def test_a_learning_rate_that_is_a_tensor_stays_the_same_tensor():
    def made():
        model = nn.Linear(2, 2)
        rates.append(torch.tensor(0.1))
        optimizer = torch.optim.Adam(model.parameters(), rates[-1], foreach=False)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def train(state):
        step(state), state["scheduler"].step()

    rates = []
    old, new, job = restored(made, train)
    assert new["optimizer"].param_groups[0]["lr"] is rates[1]
    assert not job.warnings
    assert_go_on_alike(old, new, train)


@pytest.mark.parametrize("has_own_loading", [False, True])
def test_an_optimizers_state_keeps_its_dtype(has_own_loading):
    def made():
        model = nn.Linear(2, 2).bfloat16()
        optimizer = torch.optim.SGD(model.parameters())
        if has_own_loading:
            optimizer.register_load_state_dict_post_hook(loaded.append)
        return {"model": model, "optimizer": optimizer}

    loaded = []
    old, new, _ = restored(
        made, lambda s: s["optimizer"].state[s["model"].bias].update(master=torch.rand(2))
    )
    assert shown(new) == shown(old)
    assert len(loaded) == has_own_loading


def test_restoring_an_optimizer_never_searches_its_parameters_for_each_one(monkeypatch):
    def made():
        model = nn.ParameterList(torch.ones(1) for _ in range(50))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def train(state):
        sum(state["model"]).backward()
        state["optimizer"].step()

    monkeypatch.setattr(torch.optim.Optimizer, "_process_value_according_to_param_policy", None)
    old, new, _ = restored(made, train)
    assert shown(new) == shown(old)


def test_a_wrapper_gets_its_models_own_memory_and_never_anothers():
    class App:
        def __init__(self):
            self.model, self.teacher = nn.Linear(512, 512), nn.Linear(512, 512)
            self.average, self.at_first = self.teacher.weight.data, copy.deepcopy(self.teacher)

        def state_dict(self):
            return {"model": self.model.state_dict(), "average": self.average}

        def load_state_dict(self, state):
            self.was_in_place = state["model"]["weight"].data_ptr() == self.model.weight.data_ptr()
            self.model.load_state_dict(state["model"])
            self.average = state["average"]

    def train(state):
        state["app"].average = state["app"].average + 1

    old, new, _ = restored(lambda: {"app": App()}, train)
    old, new = old["app"], new["app"]
    assert new.was_in_place
    assert (new.model.weight.equal(old.model.weight), new.average.equal(old.average)) == (True,) * 2
    assert new.teacher.weight.equal(new.at_first.weight)


def test_an_object_isnt_asked_for_its_state_before_it_is_loaded_or_if_nothing_is():
    class Loader(Holder):
        def state_dict(self):
            calls.append("state_dict")
            return self.held

    calls = []
    restored(lambda: {"loader": Loader(batch=torch.ones(2))}, lambda _: calls.append("training"))
    assert calls == ["training", "state_dict"]


def shrunk(made, train):
    """What one rank gets of the state of two, and the job."""
    got = []

    def script(worker):
        state = made()
        before, kept = shown(state), worker.restore(state)
        if worker.generation:
            assert kept or shown(state) == before
            got.append(kept)
        else:
            train(state, worker.rank)
            worker.snapshot(5000, state)
            worker.lose_host("b")

    job = run(script, "ab", min_nodes=1)
    return got[0], job


def zeros():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


class Trainer:
    def __init__(self):
        self.model = zeros()[0]
        self.state_dict, self.load_state_dict = self.model.state_dict, self.model.load_state_dict

    def __iter__(self):
        return iter(())


def with_momentum(state, rank):
    state["optimizer"].state[state["model"][0].bias]["momentum_buffer"] = torch.ones(2) * rank


@pytest.mark.parametrize(
    ("made", "train", "name"),
    [
        (
            lambda: {"model": zeros()},
            lambda s, rank: s["model"][0].bias.data.add_(rank),
            "model.0.bias",
        ),
        (lambda: {"w": torch.zeros(2)}, lambda s, rank: s["w"].add_(rank), "w"),
        (
            lambda: {"model": zeros(), "codebook": nn.BatchNorm1d(2, affine=False)},
            lambda s, rank: s["codebook"].register_buffer("codes", torch.ones(2) * rank),
            "codebook.codes",
        ),
        (
            lambda: {"model": zeros(), "trainer": Trainer()},
            lambda s, rank: s["trainer"].model.bias.data.add_(rank),
            "trainer.bias",
        ),
        (dict, lambda s, rank: s.update({rank: torch.ones(2)}), "0"),
        (
            lambda: {"model": (m := zeros()), "optimizer": torch.optim.SGD(m.parameters())},
            with_momentum,
            "optimizer.state.1.momentum_buffer",
        ),
        (
            lambda: {"model": zeros(), "own": Holder(moments=torch.zeros(2))},
            lambda s, rank: s["own"].held["moments"].add_(rank),
            "own.moments",
        ),
    ],
)
def test_weights_that_differed_between_ranks_give_none_and_the_reason(made, train, name):
    kept, job = shrunk(made, train)
    assert kept is None
    assert f"no snapshot restored: step 5000 can't be restored: {name} differed between" in job.said


def test_after_a_resize_data_is_named_whether_it_is_left_or_put_back():
    def made():
        optimizer = torch.optim.SGD((model := zeros()).parameters())
        state = {"model": model, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 9)}
        return state | {
            "loader": Holder(batches=0),
            "other": Holder(at=0),
            "hidden": torch.zeros(2),
        }

    def train(state, rank):
        state["loader"].held["batches"], state["other"].held["at"] = 7, 1 + rank
        state["hidden"] += 1 + rank
        state["model"][1].running_mean += 1 + rank

    kept, job = shrunk(made, train)
    assert (kept.state["loader"].held, kept.state["other"].held) == ({"batches": 7}, {"at": 0})
    assert kept.state["model"][1].running_mean.tolist() == [1, 1]
    assert kept.left == ("other", "hidden")
    left, carried = job.warnings
    assert left.endswith("weren't saved: other; hidden")
    assert carried.endswith("another place in the data: loader")


def test_a_model_that_is_split_by_hand_follows_its_axis_and_is_never_mixed_up():
    def script(worker):
        stage = worker.coords["pp"]
        names = ["a", "bc"][stage] if worker.generation < 2 else "abc"
        layers = nn.ParameterDict({name: torch.zeros(2) for name in names})
        state = {"stage": layers, "adam": torch.optim.Adam(layers.values())}
        state["same name"] = nn.BatchNorm1d(1)
        kept = worker.restore(state)
        assert bool(kept) == (worker.generation == 1)
        if kept:
            moments = [round(each["exp_avg"][0].item(), 4) for each in state["adam"].state.values()]
            norm = [state["same name"].bias.item(), state["same name"].running_mean.item()]
            assert (moments, norm) == [([1], [5, 1]), ([2, 3], [6, 2])][stage]
        elif not worker.generation:
            for name, layer in layers.items():
                layer.grad = torch.full((2,), 10.0 * (1 + "abc".index(name)))
            state["adam"].step()
            state["same name"].bias.data += 5 + stage
            state["same name"].running_mean += 1 + worker.rank
            worker.snapshot(1, state)
        if worker.generation < 2:
            worker.restart(["ep=2,pp=2", "dp=4,pp=1"][worker.generation])

    job = run(script, devices=4, mesh="dp=2,pp=2")
    assert job.has_succeeded
    assert "no snapshot restored: step 1 can't be restored: adam" in job.said


def test_no_snapshot_is_kept_once_a_collective_has_failed(monkeypatch):
    class Nccl:
        """As ProcessGroupNCCL, in torch/csrc/distributed/c10d/init.cpp."""

        error, _device_types = torch._C._distributed_c10d.ErrorType.SUCCESS, (torch.device("cuda"),)

        def _get_backend(self, device):
            return self

        def name(self):
            return "nccl2"

        def get_error(self):
            return self.error

    def script(worker):
        if kept := worker.restore({}):
            assert kept.step == 1
        else:
            worker.snapshot(1, {})
            group.error = type(group.error).TIMEOUT
            worker.snapshot(2, {})
            worker.crash()

    assert not collectives.failure()
    monkeypatch.setitem(torch.distributed.distributed_c10d._world.pg_map, group := Nccl(), None)
    assert "since at step 2 on rank 0, a collective has failed with TIMEOUT" in run(script).said


def test_the_gpus_digest_tells_apart_what_a_sum_wouldnt(monkeypatch):
    monkeypatch.setattr(cuda_copies, "_CHUNK_BYTES", 2**15)
    x = torch.rand(2**14, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    pairs = [x.clone().index_put_((torch.tensor(two),), -x[two]) for two in ([0, 1], [0, 1024])]
    others = [-x, x.flip(0), x.roll(4096), x.view(torch.int64).bitwise_not(), *pairs]
    digests = [cuda_copies.digest(each.view(torch.uint8)).tolist() for each in (x, *others)]
    assert all(one != other for one, other in itertools.combinations(digests, 2))
    unaligned = torch.cat([torch.zeros(3, dtype=torch.uint8), x.view(torch.uint8)])[3:]
    assert cuda_copies.digest(unaligned).tolist() == digests[0]
