import pytest
from hypothesis import given

from meshcoord_agent.script import command
from meshcoord_agent.script.detect_runtime import detect_runtime
from meshcoord_protocol.errors import UsageError
from tests.support.fuzzing import made_of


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


@pytest.mark.parametrize(
    ("first_line", "variable", "runtime"),
    [
        ("import torch", "jax", "jax"),
        ("import os; os.environ['KERAS_BACKEND'] = 'jax'", "torch", "jax"),
        ("import os; os.environ.setdefault('KERAS_BACKEND', 'jax')", "torch", "torch"),
        ("", "", "jax"),
    ],
)
def test_keras_runs_on_the_backend_that_it_is_given(
    tmp_path, monkeypatch, first_line, variable, runtime
):
    (script := tmp_path / "train.py").write_text(f"{first_line}\nimport keras")
    (tmp_path / "keras.json").write_text('{"backend": "jax"}')
    (tmp_path / "keras.py").write_text("import jax, torch")  # As if it were a checkout.
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_BACKEND", variable)
    assert detect_runtime(command.script(str(script), [])) == runtime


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
    assert detect_runtime(command.script(str(file), [])) in (None, "torch")
