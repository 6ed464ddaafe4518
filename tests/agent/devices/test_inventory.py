"""Constructed machines, faked at NVML and sysfs."""

import os
import threading
from dataclasses import replace
from unittest import mock

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_agent.devices import device_files, nvml, pci_bus, rocm, take_inventory
from meshcoord_agent.devices.cuda import visible_gpus
from meshcoord_agent.devices.gpus import Gpu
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

        def file(self, name, text=""):
            (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

        def nvml_fails(self, code):
            def fail():
                raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{code}"))

            monkeypatch.setattr(pynvml, "nvmlInit", fail)

        def amd_gpus(self, count, has_framework=True):
            """Node 0 is the CPU. The numbers of the others have one digit and two."""
            monkeypatch.setattr(rocm, "_has_rocm_framework", lambda: has_framework)
            self.nvml_fails("LIBRARY_NOT_FOUND")
            self.file("dev/kfd")
            nodes = "sys/class/kfd/kfd/topology/nodes"
            self.file(f"{nodes}/0/properties", "simd_count 0\ndrm_render_minor 0\n")
            for n in range(count):
                facts = {"simd_count": 1216, "drm_render_minor": 128 + n, "domain": 0}
                facts |= {"location_id": (26 + n) << 8, "unique_id": int("abcd"[n] * 16, 16)}
                text = "".join(f"{name} {value}\n" for name, value in facts.items())
                self.file(f"{nodes}/{8 + n}/properties", text)
                self.file(f"dev/dri/renderD{128 + n}")

        def offer(self, wanted=None, nnodes=1, **variables):
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            self.inventory = take_inventory(None, nnodes, self.said.append, wanted is not None)
            return self.inventory.offer(Host("a", "a", 1), wanted)

    monkeypatch.setattr(pci_bus, "DEVICES", tmp_path)
    monkeypatch.setattr(device_files, "ROOT", tmp_path / "root")
    prefixes = ("CUDA_", "HIP_", "ROCR_", "TPU_", "MEGASCALE_")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        monkeypatch.delenv(name)
    return Machine()


def test_with_no_accelerator_there_is_one_cpu_device(machine):
    assert (machine.offer().devices, machine.inventory.kind, machine.said) == (1, "cpu", [])


def test_gpus_come_with_their_place_and_health(machine):
    machine.pci("0000:1a:00.0", numa_node=1)
    machine.pci("0000:1b:00.0", numa_node=-1)
    first = {"fabric": (7, 3, 3), "ecc": 0, "rows": (1, 0, True, False)}
    second = {"fabric": (0, 3, 3), "ecc": 2}
    third = {"fabric": (7, 3, 1), "rows": (0, 1, False, True), "bus": ""}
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


@pytest.mark.parametrize(
    ("answers", "fault"),
    [
        ({"ecc": 0, "action": 0}, ""),
        ({"ecc": fake_nvml.Code(pynvml.NVML_ERROR_NO_PERMISSION)}, ""),
        ({"action": fake_nvml.Code(pynvml.NVML_ERROR_INVALID_ARGUMENT)}, ""),
        ({"ecc": 0, "action": 1}, "the driver says that it needs a reset"),
        ({"ecc": fake_nvml.Code(pynvml.NVML_ERROR_RESET_REQUIRED)}, "NVML says: GPU requires"),
        ({"action": fake_nvml.Code(pynvml.NVML_ERROR_TIMEOUT)}, "NVML says: Timeout"),
        ({"rows": fake_nvml.Code(pynvml.NVML_ERROR_UNKNOWN)}, "NVML says: Unknown Error"),
        ({"uuid": fake_nvml.Code(pynvml.NVML_ERROR_RESET_REQUIRED)}, "NVML says: GPU requires"),
        ({"fabric": (0, 0, 2)}, "it has not joined the NVLink fabric"),
        ({"fabric": (7, 3, 3), "fabric_status": 23}, "it failed to join the NVLink fabric"),
    ],
)
def test_every_sign_of_a_sick_gpu_is_a_fault_at_the_start_and_later(machine, answers, fault):
    machine.gpus(fake_nvml.machine(1, g0=answers))
    [gpu] = machine.offer().accelerators
    assert (gpu.fault.startswith(fault), bool(gpu.fault)) == (True, bool(fault))
    assert [each.fault for each in machine.inventory.unhealthy()] == [gpu.fault] * bool(fault)


def test_a_driver_that_stops_working_makes_every_gpu_unhealthy(machine):
    machine.gpus(fake_nvml.machine(2))
    machine.offer()
    machine.nvml_fails("LIB_RM_VERSION_MISMATCH")
    assert ["mismatch" in each.fault for each in machine.inventory.unhealthy()] == [True, True]


def test_a_gpu_in_mig_mode_is_offered_as_its_instances(machine):
    instances = [{"uuid": "MIG-xx00", "gi": 1}, {"uuid": "MIG-yy00", "gi": 2}]
    machine.gpus(fake_nvml.machine(2, g0={"mig": instances}))
    host = machine.offer()
    assert [gpu.id for gpu in host.accelerators] == ["MIG-xx00", "GPU-bb00", "MIG-yy00"]
    assert host.devices == 2
    given = machine.inventory.variables(replace(ASSIGNMENT, accelerators=(2,)), 0)
    assert given == {"CUDA_VISIBLE_DEVICES": "MIG-yy00"}


def test_without_nvml_the_kernel_lists_the_gpus_that_are_ours(machine):
    machine.nvml_fails("LIBRARY_NOT_FOUND")
    for minor, bus in enumerate(["1b", "1a", "1c"]):
        text = f"Model: \t NVIDIA H100\nGPU UUID: \t GPU-{bus}\nDevice Minor: \t {minor}\n"
        machine.file(f"proc/driver/nvidia/gpus/0000:{bus}:00.0/information", text)
    machine.file("dev/nvidia0"), machine.file("dev/nvidia1")
    assert [gpu.id for gpu in machine.offer().accelerators] == ["GPU-1a", "GPU-1b"]
    assert machine.said[0].startswith("the GPUs' health can't be checked")


@pytest.mark.parametrize("trouble", ["LIBRARY_NOT_FOUND", "LIB_RM_VERSION_MISMATCH", "silence"])
def test_gpus_that_cannot_be_listed_are_never_passed_over_in_silence(machine, monkeypatch, trouble):
    machine.file("dev/nvidiactl"), machine.file("dev/nvidia0")
    if trouble == "silence":
        monkeypatch.setattr(nvml, "_MOST_SECONDS", 0.01)
        monkeypatch.setattr(pynvml, "nvmlInit", threading.Event().wait)
    else:
        machine.nvml_fails(trouble)
    with pytest.raises(UsageError, match="this host has NVIDIA GPUs, but NVML"):
        machine.offer()
    assert machine.offer(8).devices == 8
    assert machine.said[0].startswith("warning: taking the CPU as this host's device")


def test_an_accelerator_that_we_have_no_inventory_of_is_named(machine):
    machine.file("dev/neuron0")
    machine.offer()
    assert "an AWS Neuron device" in machine.said[0]


@pytest.mark.parametrize(
    ("variables", "seen", "shown"),
    [
        ("", "abcd", "0,1,2,3"),
        ("ROCR=3,1", "db", "0,1"),
        ("ROCR=GPU-CC,0", "ca", "0,1"),
        ("ROCR=1,1,2", "b", "0"),
        ("ROCR=1,9,2", "b", "0"),
        ("HIP=1,1,2", "bc", "1,2"),
        ("CUDA=2", "c", "2"),
        ("HIP=3 CUDA=2", "d", "3"),
        ("ROCR=2,3 HIP=1", "d", "1"),
    ],
)
def test_amd_gpus_are_those_that_rocms_variables_leave(machine, variables, seen, shown):
    machine.amd_gpus(4)
    pairs = (pair.split("=") for pair in variables.split())
    host = machine.offer(**{f"{name}_VISIBLE_DEVICES": value for name, value in pairs})
    assert "".join(gpu.id[4] for gpu in host.accelerators) == seen
    assert (machine.inventory.kind, machine.said) == ("cuda", [])
    given = machine.inventory.variables(replace(ASSIGNMENT, accelerators=range(len(seen))), 0)
    assert given == {"HIP_VISIBLE_DEVICES": shown, "CUDA_VISIBLE_DEVICES": shown}


def test_an_amd_gpu_that_a_container_lacks_leaves_the_numbering(machine, tmp_path):
    machine.amd_gpus(2)
    (tmp_path / "root/dev/dri/renderD128").unlink()
    assert machine.offer().accelerators == (Accelerator(0, "GPU-" + "b" * 16, "0000:1b:00.0"),)
    (tmp_path / "root/dev/dri/renderD129").unlink()
    assert machine.inventory.unhealthy()[0].fault == "the kernel no longer shows it"
    machine.offer()
    assert "no GPU whose /dev/dri/renderD* we may open" in machine.said[0]


def test_an_amd_gpu_that_no_framework_can_use_is_left_with_a_warning(machine):
    machine.amd_gpus(1, has_framework=False)
    assert (machine.offer(4).devices, machine.inventory.kind) == (4, "cpu")
    assert "no ROCm build of torch or JAX" in machine.said[0]


def test_slices_meet_at_whichever_host_is_first_now(machine):
    machine.tpus("0x005e")
    slices = {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_SLICE_ID": "1"}
    machine.offer(nnodes=4, **V4_16, **slices, MEGASCALE_COORDINATOR_ADDRESS="gone:8081")
    assignment = replace(ASSIGNMENT, mode=Mode.SPMD, rendezvous=Rendezvous("10.0.0.9", 1, False))
    given = machine.inventory.variables(assignment, 0)
    assert given == {"MEGASCALE_COORDINATOR_ADDRESS": "10.0.0.9:8081"}


@pytest.mark.parametrize(("third", "busy"), [({"use": 0}, [1]), ({}, None)])
def test_gpus_are_at_work_if_a_kernel_has_run_and_unknown_if_one_wont_say(machine, third, busy):
    machine.gpus(fake_nvml.machine(3, g0={"use": 0}, g1={"use": 1}, g2=third))
    assert take_inventory("cuda", 1, print, False).busy() == busy
