"""Device selection and NCCL. Without a GPU, torch's CUDA calls are faked, and nothing else."""

import inspect
import os
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from meshcoord._identity import find_identity
from meshcoord._runtimes.torch import private
from meshcoord._runtimes.torch.device import select_device
from meshcoord._runtimes.torch.recipe import Recipe
from meshcoord_hooks.torch import teardown
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import DeviceKind, JobSpec, Runtime
from tests.support.fake_cuda import fake_cuda
from tests.support.fake_nccl import HAS_NEW_NCCL
from tests.support.harness import ROOT, free_port

pytestmark = pytest.mark.torch


@pytest.fixture
def select(monkeypatch):
    def select(variables, count=4, **cuda):
        fake_cuda(lambda *what: monkeypatch.setattr(*what, raising=False), count, **cuda)
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
        device = select_device(find_identity(None, runtime=Runtime.TORCH), None).device
        assert device == torch.device("cuda", torch.cuda.current_device())
        return device.index

    return select


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variables", "cuda", "index"),
    [
        ("", {}, 0),
        ("RANK=7 WORLD_SIZE=8 LOCAL_RANK=2", {}, 2),
        ("SLURM_PROCID=7 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1", {}, 1),
        ("OMPI_COMM_WORLD_RANK=7 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=2", {}, 2),
        ("RANK=7 WORLD_SIZE=8 LOCAL_RANK=2", {"count": 1}, 0),
        # CUDA was started by a query, and nothing was selected.
        ("RANK=7 WORLD_SIZE=8 LOCAL_RANK=2", {"initialized": True}, 2),
        ("RANK=7 WORLD_SIZE=8", {"initialized": True, "current": 1}, 1),
    ],
)
def test_the_launchers_local_rank_selects_the_device(select, variables, cuda, index):
    assert select(variables, **cuda) == index


@pytest.mark.parametrize("index", [0, 3])
def test_the_scripts_own_choice_is_kept_with_a_warning(select, index):
    with pytest.warns(UserWarning, match=f"keeps cuda:{index}.* meant it to use cuda:2"):
        chosen = select(
            "RANK=2 WORLD_SIZE=4 LOCAL_RANK=2", initialized=True, current=index, contexts=[index]
        )
    assert chosen == index


def test_the_last_resort_is_rank_modulo_device_count(select):
    with pytest.warns(UserWarning, match="its rank modulo 4"):
        assert select("RANK=6 WORLD_SIZE=8") == 2
    with pytest.raises(UsageError, match="6 ranks don't fill hosts of 4 GPUs evenly"):
        select("RANK=5 WORLD_SIZE=6")


def two_ranks(lab, body):
    lab.library("fake", (ROOT / "tests/support/fake_cuda.py").read_text())
    script = lab.script(f"import os, meshcoord, torch; from fake import fake_cuda\n{body}")
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    world["GLOO_SOCKET_IFNAME"] = "lo"
    return [lab.python(script, env=world | {"RANK": str(rank)}) for rank in range(2)]


@pytest.mark.parametrize("first", ["", "torch.distributed.init_process_group('gloo')"])
@pytest.mark.faults
def test_two_ranks_on_one_gpu_are_both_named_before_nccl_starts(lab, first):
    body = f"""{first}
fake_cuda(setattr, 4, current=3, initialized=True)
try:
    meshcoord.init()
except meshcoord.UsageError as error:
    import cues; print(error); cues.give(os.environ["RANK"]); cues.wait("0"); cues.wait("1")
"""
    for rank in two_ranks(lab, body):
        assert "ranks 0 and 1 both selected GPU-3" in rank.exits(0).out


@pytest.mark.faults
def test_a_guess_is_refused_if_hosts_turn_out_to_be_uneven(lab):
    first, second = two_ranks(
        lab, "fake_cuda(setattr, 2 + int(os.environ['RANK'])); meshcoord.init()"
    )
    told = first.exits(1).err + second.exits(1).err
    assert "on a host of 2 GPUs; rank 1: init(" in told


@pytest.fixture
def world_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def make_group(ranks, parts, gpu, eager=True):
    recipe = Recipe(eager, bool(parts), "nccl", timedelta(1), must_split=False)
    return private.make_group(None, ranks, lambda: parts, "ours", recipe, gpu, "label")


@pytest.mark.parametrize("eager", [True, False])
def test_an_nccl_group_of_members_is_made_under_an_unbound_world(world_of_one, monkeypatch, eager):
    gpu, seen = torch.device("cuda", 1), []

    def helper(*_, device_id, backend_options, **__):
        is_lazy = backend_options.lazy_init if backend_options else not device_id
        seen.append((world_of_one.bound_device_id, device_id, is_lazy))
        return "group", None

    monkeypatch.setattr(dist.distributed_c10d, "_new_process_group_helper", helper)
    world_of_one.bound_device_id = gpu
    make_group([0], [], gpu, eager)
    assert seen == [(None, gpu if eager or HAS_NEW_NCCL else None, not eager)]
    assert world_of_one.bound_device_id == gpu


def test_an_nccl_split_is_one_split_group_call_under_a_bound_world(world_of_one, monkeypatch):
    gpu, seen = torch.device("cuda", 1), []
    monkeypatch.setattr(dist, "ProcessGroupNCCL", SimpleNamespace(Options=object), raising=False)
    monkeypatch.setattr(
        dist,
        "split_group",
        lambda split_ranks, **_: seen.append((world_of_one.bound_device_id, split_ranks)),
    )
    assert make_group([1, 2], [[1, 2], [3, 4]], gpu) is None
    assert seen == [(gpu, [[1, 2], [3, 4]])]
    assert world_of_one.bound_device_id is None


def test_an_nccl_split_is_named_by_us_and_not_by_how_many_groups_we_hold(world_of_one, monkeypatch):
    c10d, names = dist.distributed_c10d, []
    monkeypatch.setattr(dist, "ProcessGroupNCCL", SimpleNamespace(Options=object), raising=False)
    assert "_process_group_name(" in inspect.getsource(c10d.split_group)
    monkeypatch.setattr(
        dist, "split_group", lambda **_: names.append(c10d._process_group_name([0], True))
    )
    make_group([0], [[0]], torch.device("cuda", 1))
    assert names == ["ours"] != [c10d._process_group_name([0], True)]


def test_a_live_cuda_graph_puts_the_teardown_off(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    graph, group = torch.cuda.CUDAGraph(), mock.Mock()
    monkeypatch.setattr(teardown, "_put_off", [group.shutdown])
    teardown.finish()
    assert not group.shutdown.called
    del graph
    teardown.finish()
    assert group.shutdown.called


@pytest.mark.parametrize(("built_for", "advice"), [(None, "Install a CUDA"), ("13.0", "a reset")])
def test_the_advice_fits_the_build_of_torch(monkeypatch, built_for, advice):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    identity = find_identity(None, runtime=Runtime.TORCH)
    with pytest.raises(UsageError, match=advice):
        select_device(replace(identity, spec=JobSpec(device=DeviceKind.CUDA)), None)
