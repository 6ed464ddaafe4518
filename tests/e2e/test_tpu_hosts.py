"""Real agents on a machine whose sysfs shows four TPU chips. No script here starts libtpu."""

import pytest

from tests.support.harness import needs_jax

pytestmark = pytest.mark.frameworks(False)

SHOWS = "import os, cues; cues.tell(**os.environ)\n"


@pytest.fixture(autouse=True)
def tpus(lab):
    for chip in range(4):
        lab.write(f"pci/0000:00:1{chip}.0/vendor", "0x1ae0")
        lab.write(f"pci/0000:00:1{chip}.0/device", "0x005e")
    lab.environment["TPU_ACCELERATOR_TYPE"] = "v4-8"
    lab.library(
        "sitecustomize",
        """
        import importlib, os, pathlib, socket, sys
        if sys.argv[0].endswith("meshrun"):
            pci_bus = importlib.import_module("meshcoord_agent.devices.pci_bus")
            pci_bus.DEVICES = pathlib.Path("pci")
            socket.gethostname = lambda: os.environ.get("VM", "vm")
        """,
    )


def test_a_later_worker_of_a_plain_pod_is_not_run_as_a_job_of_one(lab):
    flags = ("--runtime", "jax", lab.script(""))
    lab.meshrun(*flags, env={"VM": "t1v-n-5e3a-w-2"}).is_refused(
        "worker 2 of a TPU pod", "--nnodes"
    )
    assert "If it is one of a pod" in lab.meshrun(*flags, env={"VM": "t1v-n-5e3a-w-0"}).exits(0).err


@needs_jax
@pytest.mark.frameworks(True)
def test_a_jax_backend_that_spans_more_hosts_than_the_job_is_an_error(lab):
    script = lab.script("""
        import jax
        jax.config.update("jax_platforms", "cpu")
        jax.process_count = lambda: 4  # As libtpu has it, once it has found the pod.
        jax.distributed.initialize()
        print("configured")
        jax.devices()
    """)
    agent = lab.meshrun(script).exits(1)
    assert "this TPU slice has 4 processes, but the job has 1" in agent.err
    assert agent.out == "configured\n"


@pytest.mark.parametrize(
    ("calls", "workers"),
    [
        ("dist.init_process_group('xla', init_method='xla://'); torch_xla.launch(f)", 4),
        ("xr.use_spmd(); dist.init_process_group('gloo', init_method='xla://')", 1),
        ("dist.init_process_group('xla', init_method='xla://'); xmp.spawn(f)", 1),
        ("torch_xla.launch(f)", 1),
    ],
)
def test_only_a_script_of_torchruns_kind_gets_a_worker_for_each_chip(lab, calls, workers):
    script = lab.script(f"{SHOWS}if False: {calls}")
    facts = lab.meshrun("--runtime", "xla", "--no-warm", script).exits(0).facts
    assert ["TORCHELASTIC_RUN_ID" in told for told in facts] == [workers > 1] * workers


@pytest.mark.parametrize(
    ("flags", "given", "seen"),
    [
        ([], "", "TPU"),
        ([], "CPU", "CPU"),
        ([], "NEURON", "NEURON"),
        (["--device=cpu"], "TPU", "CPU"),
    ],
)
def test_only_the_flag_overrules_the_users_pjrt_device(lab, flags, given, seen):
    agent = lab.meshrun("--runtime", "xla", *flags, lab.script(SHOWS), env={"PJRT_DEVICE": given})
    assert agent.exits(0).facts[0]["PJRT_DEVICE"] == seen


def test_a_platform_that_was_asked_for_is_not_replaced_by_another(lab):
    agent = lab.meshrun("--runtime", "jax", lab.script(""), env={"JAX_PLATFORMS": "cuda"})
    agent.is_refused("cuda devices were asked for")


@pytest.mark.xla
@pytest.mark.frameworks(True)
def test_torch_xlas_rendezvous_does_not_narrow_an_spmd_worker_to_one_chip(lab):
    script = lab.script("""
        import os, cues, torch.distributed as dist, torch_xla.runtime as xr
        from torch_xla._internal import pjrt
        os.environ["PJRT_DEVICE"] = "CPU"
        pjrt.initialize_singleprocess = lambda: cues.tell(narrowed=True)
        xr.use_spmd()
        import torch_xla.distributed.xla_backend
        dist.init_process_group("gloo", init_method="xla://")
        cues.tell(world=dist.get_world_size())
    """)
    assert lab.meshrun(script).exits(0).facts == [{"rank": 0, "world": 1}]


@pytest.mark.xla
@pytest.mark.frameworks(True)
def test_a_variable_that_torch_xla_reads_in_compiled_code_takes_effect(lab):
    script = lab.script("""
        import os, cues
        exec("os.environ['XLA_IR_' + 'DEBUG'] = '1'")
        import torch_xla
        cues.tell(debug=torch_xla._XLAC._get_ir_debug())
    """)
    assert lab.meshrun("--device", "cpu", script).exits(0).facts[0]["debug"]
