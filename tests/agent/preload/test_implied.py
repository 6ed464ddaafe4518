import pytest

from meshcoord_agent.preload import command
from meshcoord_agent.preload.implied import implied_preloads
from meshcoord_agent.preload.script import Script
from meshcoord_agent.preload.select import plan_preloads
from meshcoord_protocol.job import Runtime


@pytest.fixture
def foreseen(tmp_path, monkeypatch):
    libraries = tmp_path / "site-packages"
    for name, extra in (("trainers", "torch"), ("tested_with_torch", "tests")):
        (folder := libraries / f"{name}-1.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f'Requires-Dist: torch>=2; extra == "{extra}"')
    monkeypatch.syspath_prepend(libraries)

    def foreseen(source):
        (path := tmp_path / "train.py").write_text(f"import os, torch\n{source}")
        given = command.script(str(path), [])
        planned = plan_preloads(given, Runtime.TORCH, {})
        preloads = implied_preloads(Script(given, {}, ["torch"]).actions, Runtime.TORCH, planned)
        return {preload.module: preload for preload in preloads}

    return foreseen


@pytest.mark.parametrize(
    ("source", "modules"),
    [
        ("torch.ones(1)", []),
        ("def main(): torch.optim.SGD([])", ["torch._dynamo"]),
        ("from torch.optim import AdamW", ["torch.optim", "torch._dynamo"]),
        ("torch.compile(print)", ["torch._dynamo"]),
        ("import re; re.compile('x'); compile('', '', 'exec')", []),
        ("from torch.distributed.fsdp import fully_shard", ["torch.distributed.fsdp"]),
        ("from torch.distributed import checkpoint", ["torch.distributed.checkpoint"]),
        ("from torch.utils.cpp_extension import load; import pytest", []),
        ("import trainers", ["torch._dynamo"]),
        ("import tested_with_torch", []),
        ("print(); import trainers", []),
        ("os.environ['TORCH_COMPILE_DISABLE'] = '1'; torch.optim.SGD([])", []),
        ("os.environ['TORCHINDUCTOR_CACHE_DIR'] = input(); torch.optim.SGD([])", []),
        ("os.environ[input()] = '1'; torch.optim.SGD([])", []),
        ("os.environ['WANDB_MODE'] = input(); torch.optim.SGD([])", ["torch._dynamo"]),
    ],
)
def test_only_safe_parts_that_the_script_will_load_are_foreseen(foreseen, source, modules):
    assert list(foreseen(source)) == modules


def test_a_part_that_is_named_gets_the_settings_before_it(foreseen):
    found = foreseen("os.environ['TORCH_COMPILE_DISABLE'] = '1'; import torch._dynamo")
    assert found["torch._dynamo"].settings == {"TORCH_COMPILE_DISABLE": "1"}


def test_our_own_client_is_foreseen(foreseen):
    assert "meshcoord._runtimes.torch.runtime" in foreseen("import meshcoord")
