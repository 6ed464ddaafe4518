"""Finding the GPU, starting on it, and making groups."""

import os
import subprocess
from pathlib import Path

import pytest

from meshcoord_agent.devices import take_inventory
from meshcoord_protocol.job import DeviceKind, Host
from tests.gpu.jobs import DEVICE, needs_gpu

pytestmark = pytest.mark.gpu
ON_GPU = DEVICE == "cuda"


@needs_gpu
def test_nvml_shows_the_gpu_that_cuda_has(lab, record_property):
    said = []
    inventory = take_inventory(DeviceKind.CUDA, 1, said.append)
    gpu = inventory.offer(Host("a", "a", 1), None).accelerators[0]
    names = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    record_property("GPU", subprocess.check_output(names, text=True).splitlines()[0])
    record_property("driver", inventory.driver)
    assert (gpu.fault, inventory.unhealthy(), said) == ("", (), [])

    del lab.environment["CUDA_VISIBLE_DEVICES"]
    script = lab.script("""
        import cues, meshcoord, torch
        with meshcoord.init() as s:
            cues.tell(uuid=str(torch.cuda.get_device_properties(s.device).uuid))
    """)
    assert gpu.id.endswith(lab.meshrun(script).exits(0).facts[0]["uuid"])


@pytest.mark.parametrize("start", ["warm", "cold"])
def test_an_unmodified_script_starts(jobs, start):
    script = """
        import os, cues, torch, torch.distributed as dist
        # Only a fork of the template has its environment as the kernel's.
        loaded = b"LOCAL_RANK" not in open("/proc/self/environ", "rb").read()
        dist.init_process_group("nccl" if os.environ["DEVICE"] == "cuda" else "gloo")
        dist.all_reduce(total := torch.ones(1, device=os.environ["DEVICE"]))
        cues.tell(total=total.item(), warm=loaded)
        dist.destroy_process_group()
    """
    facts = jobs.run(script, *(["--no-warm"] if start == "cold" else []))
    assert [(told["total"], told["warm"]) for told in facts] == [(2, start == "warm")] * 2


@pytest.mark.parametrize(
    ("flag", "splits", "connected"),
    [("--split", 3, True), ("--eager", 2, True), ("--no-split", 0, True), ("--lazy", 0, False)],
)
def test_each_kind_of_group(jobs, flag, splits, connected):
    script = """
        import cues, meshcoord, torch, torch.distributed as dist

        with meshcoord.init(mesh="dp=2,tp=1") as s:
            # From here on, the ranks hold different numbers of groups.
            alone = s.new_group([0], split=False)
            groups, nccl = [s.group("dp"), s.new_group([0, 1])], {}
            if s.device.type == "cuda":
                nccl["connected"] = groups[1]._get_backend(s.device)._is_initialized()
                nccl["splits"] = dist.group.WORLD._get_backend(s.device).comm_split_count()
            total = torch.ones(1, device=s.device)
            for group in (*groups, s.group("tp")):
                dist.all_reduce(total, group=group)
            cues.tell(total=total.item(), name=groups[1].group_name, **nccl)
    """
    first, second = jobs.run(script, flag)
    assert (first["total"], second["total"], first["name"]) == (4, 4, second["name"])
    if ON_GPU:
        assert (first["connected"], first["splits"]) == (connected, splits)


def test_fsdp_trains_and_saves_in_the_background(jobs):
    script = """
        import cues, meshcoord, torch, torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard

        with meshcoord.init() as s:
            torch.manual_seed(0)
            model = fully_shard(torch.nn.Linear(8, 8, device=s.device), mesh=s.mesh["dp"])
            optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
            for _ in range(3):
                (loss := model(torch.ones(2, 8, device=s.device)).square().mean()).backward()
                optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
            gloo = s.new_group(range(s.world_size), backend="gloo")
            dcp.async_save(model.state_dict(), checkpoint_id="saved", process_group=gloo).result()
            cues.tell(losses=losses)
    """
    first, second = jobs.run(script)
    assert first["losses"] == second["losses"] == sorted(set(first["losses"]), reverse=True)
    assert (jobs.lab.folder / "saved/.metadata").exists()


@needs_gpu
def test_a_live_cuda_graph_with_a_collective_does_not_hold_up_the_end(jobs):
    script = """
        import cues, meshcoord, torch, torch.distributed as dist

        with meshcoord.init() as s:
            total, graph = torch.ones(1, device=s.device), torch.cuda.CUDAGraph()
            dist.all_reduce(total)
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                dist.all_reduce(total)
            graph.replay()
            cues.tell(total=total.item())
    """
    assert [told["total"] for told in jobs.run(script)] == [4, 4]


@needs_gpu
def test_a_standby_answers_for_the_gpu_and_leaves_it_alone(jobs):
    asks = "import torch; GPU = torch.cuda.is_available(), torch.cuda.get_device_capability()"
    jobs.lab.library("asks", f"{asks}; TITLE = open('/proc/self/cmdline').read()")
    script = """
        import os, asks, cues, torch
        found = torch.cuda.is_available(), torch.cuda.get_device_capability("cuda:0")
        cues.tell(is_right=asks.GPU == found, is_ahead=asks.TITLE.startswith("meshcoord standby"))
        cues.wait("end")
        raise SystemExit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    agent = jobs.lab.meshrun("--max-restarts", 1, jobs.lab.script(script))
    agent.wait_for_facts(1)
    [standby] = agent.wait_for_standbys(1)
    files = [os.readlink(each) for each in Path(f"/proc/{standby.pid}/fd").iterdir()]
    assert not [file for file in files if file.startswith("/dev/nvidia")]
    jobs.lab.cue("end")
    told = [(each["is_right"], each["is_ahead"]) for each in agent.exits(0).facts]
    assert told == [(True, False), (True, True)]


def test_the_check_passes(jobs, record_property):
    first, second = (agent.exits(0) for agent in jobs.launch("--check"))
    record_property("table", " / ".join(" ".join(line.split()) for line in first.out.splitlines()))
    assert (first.out + second.out).count("  ok") == 2


@needs_gpu
@pytest.mark.parametrize("flag", ["--numa-binding=node", "--virtual-local-rank"])
def test_torchruns_flags_for_gpus(jobs, flag):
    script = "import cues, torch; cues.tell(total=torch.ones(2, device='cuda:0').sum().item())"
    agent = jobs.lab.meshrun("--nproc-per-node", "gpu", flag, jobs.lab.script(script))
    assert agent.exits(0).facts == [{"rank": 0, "total": 2}]
