"""Real torch_xla on CPU. `make test-xla` runs these."""

import re

import pytest

from tests.support.harness import ROOT

pytestmark = pytest.mark.xla


@pytest.mark.parametrize("auto", [[], ["--auto-sharding"]], ids=["manual", "auto"])
def test_spmd_mode_gives_a_mesh_that_shards(lab, auto):
    script = lab.script("""
        import cues, meshcoord, torch, torch_xla, torch_xla.distributed.spmd as xs

        with meshcoord.init() as s:
            weights = torch.ones(4, 4).to(s.device)
            xs.mark_sharding(weights, s.mesh, ("dp", "tp"))
            cues.tell(
                spmd=torch_xla.runtime.is_spmd(),
                auto=torch_xla._XLAC._xla_get_auto_sharding(),
                sharding=torch_xla._XLAC._get_xla_sharding_spec(weights),
                shapes=[dict(s.mesh.shape()), dict(s.new_mesh("ep=-1").shape())],
            )
            for call in (meshcoord.init, s.restart):
                try:
                    call(mode="per-device")
                except meshcoord.UsageError as error:
                    print(error)
    """)
    lab.serve()
    agent = lab.agent("a", "--devices-per-host", 4, "--mesh", "dp=2,tp=2", *auto, script, nnodes=1)
    [told] = agent.exits(0).facts
    assert (told["spmd"], told["auto"]) == (True, bool(auto))
    assert told["sharding"].startswith("{devices=[2,2]")
    assert told["shapes"] == [{"dp": 2, "tp": 2}, {"ep": 4}]
    assert "can't be undone inside a process" in agent.out
    assert "can't run 4 processes on CPU" in agent.out
    assert not re.search("cold|not sharing|Exception ignored", agent.err)
    [rank] = lab.status()["ranks"]
    assert (rank["report"]["runtime"], rank["devices"][3]["coords"]) == ("xla", {"dp": 1, "tp": 1})


def test_a_restart_leaves_spmd_mode(lab):
    script = lab.script("""
        import cues, meshcoord, torch, torch_xla
        s = meshcoord.init()
        total = torch.ones(3, device=s.device).sum().item()
        cues.tell(mode=s.mode, spmd=torch_xla.runtime.is_spmd(), sum=total)
        if s.mode == "spmd":
            s.restart(mode="per-device")
    """)
    told = [
        (facts["mode"], facts["spmd"], facts["sum"]) for facts in lab.meshrun(script).exits(0).facts
    ]
    assert told == [("spmd", True, 3), ("per-device", False, 3)]


def test_several_cpu_processes_are_refused_under_another_launcher_too(lab):
    script = lab.script("import torch_xla, meshcoord; meshcoord.init()")
    variables = {"RANK": "0", "WORLD_SIZE": "2", "PJRT_DEVICE": "CPU"}
    assert "can't run 2 processes on CPU" in lab.python(script, env=variables).exits(1).err


def test_the_example_learns_the_same_on_four_devices_as_on_one(lab):
    def losses(process):
        return [float(loss) for loss in re.findall(r"loss (\S+)", process.exits(0).out)]

    example = ROOT / "examples/xla_mlp.py"
    sharded = losses(lab.meshrun("--devices-per-host", 4, "--mesh", "dp=2,tp=2", example))
    alone = losses(lab.python(example, env={"PJRT_DEVICE": "CPU"}))
    assert sharded == pytest.approx(alone, abs=1e-3)
    assert alone[-1] < alone[0] / 2


def test_the_private_start_for_other_launchers_is_still_there(lab):
    script = lab.script("""
        import os
        from meshcoord._runtimes.xla import private as xla_private
        xla_private.start_one_of_several(0, 1)
        print(os.environ["PJRT_LOCAL_PROCESS_COUNT"], xla_private.local_device_names())
    """)
    assert lab.python(script, env={"PJRT_DEVICE": "CPU"}).exits(0).out == "1 ['CPU:0']\n"
