import argparse
import dataclasses
import enum
import pathlib

import numpy
import pytest
import torch

from meshcoord._agreement.hashing import digest, key_hashes
from meshcoord_protocol.errors import UsageError


@dataclasses.dataclass
class Config:
    rate: float
    layers: tuple


Colour = enum.Enum("Colour", "RED BLUE")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, 2: {3, "x"}}, {2: {"x", 3}, "a": 1}),
        (Config(0.1, (1, 2)), argparse.Namespace(layers=[1, 2], rate=0.1)),
        (float("nan"), numpy.float64("nan")),
        (pathlib.Path("a"), "a"),
        (numpy.arange(4)[::2], numpy.array([0, 2])),
        (torch.eye(2, dtype=torch.bfloat16).T, torch.eye(2, dtype=torch.bfloat16)),
        (torch.ones(1, 3)[:, 1], torch.ones(1).to_sparse()),
        (torch.from_numpy(numpy.zeros(0)), torch.zeros(0, dtype=float)),
        ([Colour.RED, len, torch.float32], [Colour.RED, len, torch.float32]),
    ],
)
def test_equal_values_have_one_digest(one, other):
    assert digest(one) == digest(other)


def test_different_values_do_not():
    big = numpy.zeros(10**4)
    values = [
        *(1, 1.0, True, "1", b"1", None, [], {}, set(), [1], [[1]], {"a": 1}, {1: "a"}, {"1": "a"}),
        *(
            [1, 2],
            [2, 1],
            Colour.RED,
            Colour.BLUE,
            torch.float16,
            torch.bfloat16,
            torch.tensor(1.0),
        ),
        *(
            big,
            big.reshape(100, 100),
            big.astype("int64"),
            numpy.where(numpy.arange(10**4) == 5000, 1.0, 0),
        ),
    ]
    assert len(set(map(digest, values))) == len(values)


def test_keys_are_paths():
    assert list(key_hashes({"model": Config(0.1, (1,)), "a b": {}})) == [
        "model.rate",
        "model.layers[0]",
        "['a b']",
    ]


def test_what_cannot_be_compared_is_named():
    with pytest.raises(UsageError, match=r"can't compare a\[0\], which is a object"):
        digest({"a": [object()]})
    with pytest.raises(UsageError, match="can't compare schedule, which is a function"):
        digest({"schedule": lambda step: step})
    loop = []
    loop.append(loop)
    with pytest.raises(UsageError, match="contains itself"):
        digest(loop)
