"""What we assume of the backend that "nccl" means from torch 2.15 on, against torch's own code."""

import re
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from meshcoord._runtimes.torch import private
from meshcoord._runtimes.torch.recipe import Recipe
from meshcoord_agent.checks import with_torch
from tests.support.fake_cuda import fake_cuda
from tests.support.fake_nccl import HAS_NEW_NCCL
from tests.support.harness import ROOT

pytestmark = pytest.mark.torch
needs_new_nccl = pytest.mark.skipif(not HAS_NEW_NCCL, reason="this torch has the old NCCL backend")


@pytest.fixture(autouse=True)
def fakes(lab):
    for name in ("fake_nccl", "fake_cuda"):
        lab.library(name, (ROOT / f"tests/support/{name}.py").read_text())


@needs_new_nccl
@pytest.mark.faults
def test_a_deadlock_is_proven_from_its_own_record(lab):
    script = lab.script("""
        import fake_nccl, torch, torch.distributed as dist
        fake_nccl.register_as_new_nccl(), dist.init_process_group(fake_nccl.NAME)
        dist.all_reduce(one := torch.ones(1))
        dist.broadcast(one, 0) if dist.get_rank() else dist.all_reduce(one)
    """)
    agent = lab.meshrun("--nproc-per-node", 2, "--log-dir", "logs", script).exits(1)
    assert "a deadlock; ranks differ in collective 2" in agent.err
    assert "is off" not in agent.err
    assert len(list(lab.folder.glob("logs/*/attempt_0/stall/nccl2_trace_rank_?"))) == 2


@pytest.mark.faults
def test_a_cuda_world_whose_record_is_empty_is_reported(lab):
    script = lab.script("""
        import cues, fake_nccl, torch, torch.distributed as dist
        fake_nccl.install(globals()), dist.init_process_group(fake_nccl.NAME)
        torch.cuda.is_initialized = lambda: True
        dist.all_reduce(one := torch.ones(1)), dist.all_reduce(one)
        cues.wait("end")
        dist.destroy_process_group()
    """)
    agent = lab.meshrun("--nproc-per-node", 2, script, env={"TORCH_FR_BUFFER_SIZE": "0"})
    agent.wait_for("warning: following NCCL's collectives is off: NCCL's flight record is empty")
    lab.cue("end")
    assert len(re.findall("is off", agent.exits(0).err)) == 1


class Made(Exception):
    """It carries the device and the options with which torch makes the backend."""


@pytest.fixture
def gpus(monkeypatch):
    """Four GPUs, and a stop just before NCCL would touch one."""

    def make(store, rank, size, options, device):
        raise Made(device, options.lazy_init)

    fake_cuda(monkeypatch.setattr, 4)
    monkeypatch.setattr(dist.distributed_c10d, "ProcessGroupNCCL2", make)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    yield
    dist.distributed_c10d._world.group_count = 0


@needs_new_nccl
@pytest.mark.parametrize("eager", [True, False])
def test_a_group_is_on_our_device_and_as_lazy_as_we_report(gpus, eager):
    gpu, recipe = torch.device("cuda", 3), Recipe(eager, False, "nccl", timedelta(1), False)
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
    try:
        with pytest.raises(Made) as made:
            private.make_group(store, [0], None, "name", recipe, gpu, "label")
    finally:
        dist.destroy_process_group()
    assert made.value.args == (gpu, not eager)


@needs_new_nccl
@pytest.mark.parametrize("device", [0, 2])
def test_the_second_host_of_a_check_is_bound_to_the_device_that_it_tests(gpus, device):
    with pytest.raises(Made) as made:
        with_torch._reducer(dist.HashStore(), 1, "cuda", device)
    assert made.value.args[0] == torch.device("cuda", device)


def test_a_check_gives_each_device_a_world_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(with_torch, "dist", calls := mock.Mock())
    for device in range(2):
        with_torch._reducer(None, 1, "cuda", device)
    bound = [call.kwargs["device_id"].index for call in calls.init_process_group.mock_calls]
    assert (bound, calls.destroy_process_group.called) == ([0, 1], True)
