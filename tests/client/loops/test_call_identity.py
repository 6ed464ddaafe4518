"""A call keeps its name when the script leaves earlier ones out, or else it has none."""

import json

import pytest

pytestmark = pytest.mark.frameworks(False)

START = """
import json, os, pathlib
from meshcoord._loops.call_identity import identify_call

def train(number):
    if number >= int(os.environ["FIRST"]):
        print(json.dumps(identify_call([], [], {}).name))
"""


def names(lab, loop, first):
    script = lab.python(lab.script(START + loop), env={"FIRST": str(first)})
    return list(map(json.loads, script.exits(0).out.split()))


@pytest.mark.parametrize(
    "loop",
    [
        "train(0)\ntrain(1)",
        "for config in ({'lr': 0}, {'lr': 1}): train(config['lr'])",
        "for path in map(pathlib.Path, '01'):\n train(int(path.name))",
    ],
)
def test_calls_that_can_be_told_apart(lab, loop):
    first, second = names(lab, loop, first=0)
    assert "" != first != second
    assert names(lab, loop, first=1) == [second]


@pytest.mark.parametrize(
    "loop",
    [
        "n = 0\nwhile n < 2:\n train(n)\n n += 1",
        "for get, seed in ((lambda: 0, 7), (lambda: 1, 7)): train(get())",
        "[train(number) for number in (0, 1)]",
        "list(map(train, (0, 1)))",
    ],
)
def test_calls_that_cannot(lab, loop):
    assert names(lab, loop, first=0) == ["", ""]
