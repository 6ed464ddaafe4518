import textwrap

import pytest
from hypothesis import given

from meshcoord_agent.preload import command, select
from meshcoord_agent.preload.detect_runtime import detect_runtime
from meshcoord_agent.preload.select import plan_preloads
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Runtime
from tests.support.fuzzing import made_of


@pytest.fixture
def plan(tmp_path):
    def plan(source, environment=(), **modules):
        for name, text in {"train": source, **modules}.items():
            path = tmp_path / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text("import os\n" + textwrap.dedent(text))
        preloads = plan_preloads(
            command.script(str(tmp_path / "train.py"), []), Runtime.TORCH, dict(environment)
        )
        return {p.module: (p.settings, p.uncertain) for p in preloads}

    return plan


@pytest.mark.parametrize(
    ("source", "settings", "uncertain"),
    [
        ("import torch; os.environ['A'] = '1'", {}, ()),
        ("os.environ['A'] = '1'; from torch import nn", {"A": "1"}, ()),
        ("os.environ.update({'A': '1'}, B='2'); import torch.nn", {"A": "1", "B": "2"}, ()),
        ("os.environ.setdefault('A', '1'); import torch", {"A": "1"}, ()),
        ("os.environ.setdefault('SET', '1'); import torch", {}, ()),
        ("del os.environ['A']; os.environ.pop('B', 0); import torch", {"A": None, "B": None}, ()),
        ("os.environ['A'] = os.getcwd(); import torch", {}, ("A",)),
        ("if os.name: os.environ['A'] = '1'\nimport torch", {}, ("A",)),
        ("os.putenv('A', '1'); import torch", {}, ("A",)),
        ("for k in 'AB': os.environ[k] = '1'\nimport torch", {}, ("variables",)),
        ("env = os.environ; env['A'] = '1'; import torch", {"A": "1"}, ()),
        ("from os import environ as E; E['A'] = '1'; import torch", {"A": "1"}, ()),
        ("os.sched_setaffinity(0, {0}); import torch", {}, ("the CPU affinity",)),
        ("def later(): os.environ['A'] = '1'\nimport torch", {}, ()),
        (
            "def go(): os.environ['A'] = '1'\nif __name__ == '__main__': go(); import torch",
            {"A": "1"},
            (),
        ),
        ("def callback():\n os.environ['A'] = '1'\n import torch", {}, ("A",)),
        ("os.environ['A'] = '1'; import lightning; os.environ['B'] = '2'", {"A": "1"}, ("B",)),
    ],
)
def test_what_a_script_sets_before_it_imports_torch(plan, source, settings, uncertain):
    assert plan(source, {"SET": "0"})["torch"] == (settings, uncertain)


def test_the_users_own_modules_are_followed(plan):
    modules = {"pkg__a": "from . import b\nimport torch", "pkg__b": "os.environ['A'] = '1'"}
    assert plan("import pkg.a", **modules)["torch"] == ({"A": "1"}, ())


def test_a_dotenv_file_is_read_for_its_names(plan, tmp_path):
    (tmp_path / ".env").write_text("export A=1\n\nB = 'x=y'\n")
    source = "from dotenv import load_dotenv; load_dotenv(); import torch"
    assert plan(source)["torch"] == ({}, ("A", "B"))


def test_numpy_and_torch_each_get_their_own_settings(plan):
    preloads = plan("import numpy; os.environ['A'] = '1'; import torch")
    assert preloads == {"numpy": ({}, ()), "torch": ({"A": "1"}, ())}


@pytest.mark.parametrize("source", ["import json", "import torch\ndef ("])
def test_nothing_is_preloaded_for_a_script_that_cannot_use_it(plan, source):
    assert plan(source) == {}


@pytest.mark.parametrize(
    ("source", "runtime"),
    [
        ("import numpy", None),
        ("from torch import nn", "torch"),
        ("import jax.numpy as jnp", "jax"),
        ("def main():\n import flax", "jax"),
        ("import torch_xla", "xla"),
        ("import torch\nif TYPE_CHECKING: import jax", "torch"),
        ("import torch, helper", "torch"),
        ("import helper\nfrom accelerate import Accelerator", "torch"),
        ("import helper, transformers", "torch"),
        ("import jax\nfrom transformers import AutoTokenizer", "jax"),
        ("import helper, on_torch.parts", "torch"),
        ("import on_jax\ndef unused(): import torch", "jax"),
        ("import jax, on_torch", "jax"),
        ("import numpy, helper", "jax"),
        ("import transformers\ndef main(): import jax\nmain()", "jax"),
        ("import helper\ndef main(): import torch\nmain()", "torch"),
    ],
)
def test_the_runtime_is_what_the_script_imports(tmp_path, monkeypatch, source, runtime):
    files = {
        "train.py": source,
        "helper.py": "def never_called():\n import jax",
        "site-packages/on_torch/__init__.py": "from . import (\n  other,\n  inner as it,\n)",
        "site-packages/on_torch/inner.py": "import os, torch.nn\nif False:\n import jax",
        "site-packages/on_jax.py": "from jax import numpy",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert detect_runtime(command.script(str(tmp_path / "train.py"), [])) == runtime


@pytest.mark.parametrize("torch", ["import torch", "from transformers import Trainer"])
def test_a_script_with_both_frameworks_is_torchs_only_on_a_line_for_torchrun(tmp_path, torch):
    (script := tmp_path / "train.py").write_text(f"import jax\n{torch}")
    warnings = []
    assert detect_runtime(command.script(str(script), []), warnings.append) == "torch"
    assert "--runtime jax" in warnings[0]
    with pytest.raises(UsageError, match="imports both"):
        detect_runtime(command.script(str(script), []))


@given(
    made_of("import torch\n", "import os\n", "os.environ['A']", " = ", "if x:\n ", "(", ")", "\n")
)
def test_any_script_is_read_or_refused(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "train.py").write_text(text)
    preloads = select.plan_preloads(command.script(str(file), []), Runtime.TORCH, {})
    assert {preload.module for preload in preloads} <= {"numpy", "torch"}
