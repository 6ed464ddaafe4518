"""Constructed machines, faked at NVML and sysfs."""

import os
from dataclasses import replace
from unittest import mock

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_agent.devices import pci_bus, take_inventory
from meshcoord_agent.devices.cuda import visible_gpus
from meshcoord_agent.devices.nvml import Gpu
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Accelerator, Assignment, Host, Mode, Rendezvous
from meshcoord_protocol.mesh import Mesh
from tests.support import fake_nvml
from tests.support.fuzzing import made_of

ASSIGNMENT = Assignment(
    0, Mesh.parse("dp=8"), Mode.PER_DEVICE, 1, 2, 4, 4, "", Rendezvous("", 1, True), 0
)
V4_16 = {
    "TPU_WORKER_HOSTNAMES": "w0,w1",
    "TPU_WORKER_ID": "1",
    "TPU_HOST_BOUNDS": "1,1,2",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    class Machine:
        def __init__(self):
            self.said = []
            self.gpus([])

        def gpus(self, gpus):
            for name, function in fake_nvml.functions(pynvml, gpus).items():
                monkeypatch.setattr(pynvml, name, function)

        def pci(self, address, **attributes):
            (tmp_path / address).mkdir()
            for name, value in attributes.items():
                (tmp_path / address / name).write_text(f"{value}\n")

        def tpus(self, device, chips=4, functions=1):
            self.pci("0000:00:01.0", vendor="0x1ae0", device="0x0042")  # A network card.
            for chip in range(chips):
                for function in range(functions):
                    self.pci(f"0000:00:1{chip}.{function}", vendor="0x1ae0", device=device)

        def offer(self, wanted=None, nnodes=1, **variables):
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            self.inventory = take_inventory(None, nnodes, self.said.append)
            return self.inventory.offer(Host("a", "a", 1), wanted)

    monkeypatch.setattr(pci_bus, "DEVICES", tmp_path)
    for name in [name for name in os.environ if name.startswith(("CUDA_", "TPU_", "MEGASCALE_"))]:
        monkeypatch.delenv(name)
    return Machine()


def test_with_no_accelerator_there_is_one_cpu_device(machine):
    assert (machine.offer().devices, machine.inventory.kind, machine.said) == (1, "cpu", [])


def test_gpus_come_with_their_place_and_health(machine):
    machine.pci("0000:1a:00.0", numa_node=1)
    machine.pci("0000:1b:00.0", numa_node=-1)
    first = {"fabric": (7, 3, 3), "ecc": 0, "rows": (1, 0, True, False)}
    second = {"fabric": (0, 3, 3), "ecc": 2}
    third = {"fabric": (7, 3, 2), "rows": (0, 1, False, True), "bus": ""}
    machine.gpus(fake_nvml.machine(3, g0=first, g1=second, g2=third))
    assert machine.offer().accelerators == (
        Accelerator(0, "GPU-aa00", "0000:1a:00.0", 1, "07" * 16 + ".3"),
        Accelerator(1, "GPU-bb00", "0000:1b:00.0", fault="uncorrected ECC errors: 2"),
        Accelerator(2, "GPU-cc00", fault="a memory row could not be remapped"),
    )


def test_gpus_that_are_hidden_or_lost_leave_the_numbering(machine):
    machine.gpus(fake_nvml.machine(g0={"error": "NO_PERMISSION"}, g2={"error": "GPU_IS_LOST"}))
    assert [gpu.id for gpu in machine.offer(CUDA_VISIBLE_DEVICES="1").accelerators] == ["GPU-dd00"]
    assert machine.said == ["GPU 2 can't be used: NVML says: GPU is lost"]


@pytest.mark.parametrize(
    ("setting", "seen"),
    [
        ("2,1", "cb"),
        ("0,2,-1,1", "ac"),
        ("-1", ""),
        ("0,9,1", "a"),
        ("0, 1,", "ab"),
        ("0-3", "a"),
        ("1gpu2,2ampere", "bc"),
        ("01,1", ""),
        ("all", ""),
        ("GPU-cc,GPU-a", "ca"),
        ("GPU-", ""),
        ("GPU-aa,GPU-a", ""),
        ("GPU-AA", ""),
        ("GPU-bb, GPU-cc", "b"),
        ("0,GPU-bb", "a"),
        ("GPU-bb,0", "b"),
        ("MIG-yy", "y"),
        ("MIG-GPU-dd00/1/0", "x"),
    ],
)
def test_every_form_of_cuda_visible_devices(machine, setting, seen):
    instances = [{"uuid": "MIG-xx00", "gi": 1}, {"uuid": "MIG-yy00", "gi": 2}]
    machine.gpus(fake_nvml.machine(g3={"mig": instances}))
    host = machine.offer(CUDA_VISIBLE_DEVICES=setting)
    assert "".join(gpu.id[4] for gpu in host.accelerators) == seen


@given(
    st.lists(st.sampled_from(["0", "1", " 2", "3x", "02", "-1", "x", ""]), min_size=1).map(",".join)
)
def test_indices_are_read_as_torch_reads_them(setting):
    torch = pytest.importorskip("torch")
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=setting):
        theirs = torch.cuda._parse_visible_devices()
    ours = visible_gpus(setting, [Gpu(f"GPU-{number}") for number in range(4)])
    assert [int(entry) for entry, _ in ours] == theirs


@pytest.mark.parametrize(
    ("variables", "granted", "shown"),
    [
        ({}, (0, 1, 2, 3), None),
        ({}, (0, 1), "0,1"),
        ({}, (2, 3), "2,3"),
        ({"CUDA_VISIBLE_DEVICES": "3,2,1"}, (1, 2), "2,1"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-d,GPU-b"}, (1,), "GPU-bb00"),
        ({"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, (0, 1), "GPU-aa00,GPU-bb00"),
    ],
)
def test_workers_are_shown_only_their_hosts_gpus(machine, variables, granted, shown):
    machine.gpus(fake_nvml.machine())
    machine.offer(**variables)
    given = machine.inventory.variables(replace(ASSIGNMENT, accelerators=granted), 0)
    assert given.get("CUDA_VISIBLE_DEVICES") == shown


def test_more_workers_than_gpus_is_refused(machine):
    machine.gpus(fake_nvml.machine(2))
    with pytest.raises(UsageError, match="shows 2 GPUs, and two ranks can't share one"):
        machine.offer(4)


@pytest.mark.parametrize(
    ("device", "functions", "devices", "bounds"),
    [("0x005e", 1, 4, "2,2,1"), ("0x0076", 2, 8, "2,2,1,2"), ("0x0027", 1, 8, None)],
    ids=["v4", "7x", "v3"],
)
def test_one_tpu_host_needs_no_variables(machine, device, functions, devices, bounds):
    machine.tpus(device, functions=functions)
    host = machine.offer()
    assert len({accelerator.id for accelerator in host.accelerators}) == host.devices == devices
    assert bool(host.not_per_device) == (bounds is None)
    if bounds:
        variables = machine.inventory.variables(replace(ASSIGNMENT, devices=devices), 0)
        assert variables["TPU_PROCESS_BOUNDS"] == bounds


def test_a_v4_16_gets_the_per_chip_variables_that_torch_xla_would_set(machine):
    machine.tpus("0x005e")
    assert machine.offer(nnodes=2, **V4_16).tpu.worker_id == 1
    assert machine.inventory.variables(replace(ASSIGNMENT, mode=Mode.SPMD), 0) == {}
    assert machine.inventory.variables(ASSIGNMENT, 1) == {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "2,2,2",
        "TPU_PROCESS_ADDRESSES": "w0:8476,w0:8477,w0:8478,w0:8479,w1:8476,w1:8477,w1:8478,w1:8479",
        "TPU_PROCESS_PORT": "8477",
        "TPU_VISIBLE_CHIPS": "1",
        "CLOUD_TPU_TASK_ID": "5",
    }


def test_several_tpu_hosts_with_no_variables_can_only_run_spmd(machine):
    machine.tpus("0x006f")
    assert "Set TPU_WORKER_HOSTNAMES" in machine.offer(nnodes=4).not_per_device


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"nnodes": 1}, "Use --nnodes 2"),
        ({"TPU_VISIBLE_CHIPS": "0"}, "brings all its chips"),
        ({"wanted": 2}, "only works whole"),
        ({"TPU_WORKER_ID": "2"}, "from 0 to 1"),
        ({"TPU_HOST_BOUNDS": "2x1"}, "three numbers"),
        ({"TPU_HOST_BOUNDS": "2,2,1"}, "is 16 chips"),
        ({"MEGASCALE_NUM_SLICES": "2", "nnodes": 4}, "MEGASCALE_SLICE_ID is not set"),
    ],
)
def test_a_slice_that_does_not_add_up_is_refused(machine, changes, complaint):
    machine.tpus("0x005e")
    with pytest.raises(UsageError, match=complaint):
        machine.offer(**{"nnodes": 2, **V4_16, **changes})


@given(made_of(",", " ", "GPU-", "aa", "MIG-", "+"))
def test_cuda_visible_devices(text):
    gpus = [Gpu("GPU-aa"), Gpu("GPU-ab"), Gpu("GPU-b")]
    visible = [gpu for _, gpu in visible_gpus(text, gpus)]
    assert len(set(visible) & set(gpus)) == len(visible)
