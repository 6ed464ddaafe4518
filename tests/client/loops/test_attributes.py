"""What is kept of objects that have no state dict."""

import copy
import random
import threading
from types import SimpleNamespace

import pytest
import torch

from meshcoord._loops.attributes import Attributes
from meshcoord._loops.overrides import Unsupported

pytestmark = pytest.mark.torch


class Callback:
    def __init__(self, port):
        self.port, self.lock, self.count, self.gone = port, threading.Lock(), 0, 1
        self.losses, self.by_name = [], {"means": [torch.zeros(2)], "port": port}
        self.model, self.random = torch.nn.Sequential(torch.nn.Dropout(0.5)), random.Random(0)
        self.model.append(torch.nn.Linear(1, 1))


def watching(callback):
    attributes = Attributes([])
    attributes.watch({"Callback": callback})
    return attributes


def test_what_training_has_changed_comes_back_and_the_rest_stays():
    old, new = Callback(port=1), Callback(port=2)
    attributes, mean = watching(old), new.by_name["means"][0]
    old.count, old.best, old.chosen = 5, {"weights": torch.ones(1)}, old.model
    old.losses.append(0.5)
    old.by_name["means"][0].data.add_(3)
    old.model[0].p = 0.1
    old.model.eval().requires_grad_(False)
    del old.gone
    watching(new).books.load_state_dict(copy.deepcopy(attributes.books.state_dict()))

    assert (new.count, new.losses, new.best, new.chosen) == (5, [0.5], old.best, new.model)
    assert (new.port, new.by_name["port"], hasattr(new, "gone")) == (2, 2, False)
    assert new.by_name["means"][0] is mean
    assert mean.tolist() == [3, 3]
    assert (new.model[0].p, new.model.training, new.model[1].bias.requires_grad) == (
        0.1,
        False,
        False,
    )
    assert set(attributes.objects) == {"Callback.model", "Callback.random"}


def test_large_containers_and_losses_with_graphs_are_kept_restart_after_restart():
    def made():
        callback = Callback(port=1)
        callback.weights, callback.seen = [0.0] * 5000, dict.fromkeys(range(5000), 0)
        return callback, watching(callback)

    old, attributes = made()
    old.weights[7] = old.seen[7] = 1.5
    state = attributes.books.state_dict()
    state["changes"].append(("Callback.losses", None, "value", [torch.ones(1, requires_grad=True)]))
    for _ in range(2):
        new, attributes = made()
        attributes.books.load_state_dict(state)
        state = attributes.books.state_dict()
    assert (new.weights, new.seen, new.losses) == (old.weights, old.seen, [1])


def test_of_a_datamodule_only_settings_are_kept_and_nothing_is_deleted():
    modules = [SimpleNamespace(limit=16, augments=False, size=2, rows=[1]) for _ in range(2)]
    attributes = [Attributes([]), Attributes([])]
    for each, module in zip(attributes, modules, strict=True):
        each.watch_settings("datamodule", module)
    vars(modules[0]).update(limit=None, augments=True, size=object(), rows=[2])
    attributes[1].books.load_state_dict(attributes[0].books.state_dict())
    assert vars(modules[1]) == {"limit": None, "augments": True, "size": 2, "rows": [1]}


@pytest.mark.parametrize(
    "change",
    [
        lambda callback: setattr(callback, "lock", threading.Lock()),
        lambda callback: setattr(callback, "teacher", torch.nn.Linear(1, 1)),
        lambda callback: callback.losses.append(lambda: 0),
        lambda callback: callback.model.register_forward_hook(lambda *_: None),
    ],
)
def test_a_change_that_cannot_be_made_again_is_refused(change):
    attributes = watching(callback := Callback(port=1))
    change(callback)
    with pytest.raises(Unsupported, match=r"Callback\.\w+"):
        attributes.books.state_dict()
