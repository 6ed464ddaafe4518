"""Real agents and a real coordinator, on a machine whose NVML shows four GPUs."""

import os
import signal

import pynvml
import pytest

from tests.support.harness import ROOT

pytestmark = pytest.mark.frameworks(False)

SHOWS = """
    import os, cues
    cues.tell(visible=os.environ.get("CUDA_VISIBLE_DEVICES"), order=os.environ["CUDA_DEVICE_ORDER"])
    cues.wait("finish")
"""


@pytest.fixture(autouse=True)
def gpus(lab):
    del lab.environment["CUDA_VISIBLE_DEVICES"]
    lab.library(
        "pynvml",
        f"""
        import os, runpy, sys
        exec(open({pynvml.__file__!r}).read())
        fake = runpy.run_path({str(ROOT / "tests/support/fake_nvml.py")!r})
        gpus = fake["machine"](g0={{"ecc": int(os.environ.get("ECC_ERRORS", 0))}})
        globals().update(fake["functions"](sys.modules[__name__], gpus))

        def nvmlInit():
            if os.path.exists("first GPU breaks"):
                gpus[0]["ecc"] = 2
        """,
    )


def test_two_jobs_get_disjoint_gpus_and_a_third_is_told_who_holds_them(lab):
    script = lab.script(SHOWS)
    coordinator = lab.serve()
    first = lab.agent("a", "--nproc-per-node", 2, script, job="one", nnodes=1)
    assert first.wait_for_facts(2)[1] == {"rank": 1, "visible": "0,1", "order": "PCI_BUS_ID"}
    coordinator.signal(signal.SIGKILL)
    coordinator.exits(-signal.SIGKILL)
    lab.serve()
    lab.status("one", until=lambda status: status["hosts"][0]["state"] == "active")

    second = lab.agent("b", "--nproc-per-node", 2, script, job="two", nnodes=1)
    assert [facts["visible"] for facts in second.wait_for_facts(2)] == ["2,3", "2,3"]
    status = lab.status("two")
    assert [rank["devices"][0]["index"] for rank in status["ranks"]] == [2, 3]
    assert [gpu["id"] for gpu in status["hosts"][0]["accelerators"]] == ["GPU-cc00", "GPU-dd00"]
    lab.agent("c", script, job="three", nnodes=1).is_refused(
        "job one holds 0, 1 as host a; job two holds 2, 3 as host b"
    )
    lab.cue("finish")
    first.exits(0), second.exits(0)
    assert len(lab.agent("c", script, job="three", nnodes=1).exits(0).facts) == 4


@pytest.mark.faults
def test_a_job_waits_for_the_gpus_of_an_agent_that_was_killed(lab):
    script = lab.script(SHOWS)
    lab.serve("--host-timeout", 3)
    dead = lab.agent("a", script, job="one", nnodes=1)
    dead.wait_for_facts(4)
    dead.signal(signal.SIGKILL)
    lab.status("one", until=lambda status: status["hosts"][0]["state"] != "active")
    lab.cue("finish")
    lab.agent("a", script, job="two", nnodes=1).exits(0)


def test_xla_is_refused_gpus_that_it_cannot_use(lab):
    lab.meshrun("--runtime", "xla", lab.script("")).is_refused("without its CUDA plugin")


@pytest.mark.parametrize(("variables", "workers"), [({}, 2), ({"CUDA_VISIBLE_DEVICES": "3"}, 1)])
def test_the_schedulers_count_of_gpus_is_an_upper_bound(lab, variables, workers):
    lab.cue("finish")
    slurm = {"SLURM_JOB_NODELIST": "n1", "SLURM_NODEID": "0", "SLURM_GPUS_ON_NODE": "2"}
    assert len(lab.meshrun(lab.script(SHOWS), env=slurm | variables).exits(0).facts) == workers


def test_a_driver_that_differs_is_named(lab):
    script = lab.script("")
    lab.serve()
    a = lab.agent("a", "--nproc-per-node", 1, script)
    lab.agent("b", "--nproc-per-node", 1, script, env={"DRIVER": "535.2"}).exits(0)
    assert "the GPU driver differs: 535.2 on b, but 570.1 on a" in a.exits(0).err


def test_an_unhealthy_gpu_is_named_and_avoided(lab):
    lab.cue("finish")
    agent = lab.meshrun("--nproc-per-node", 3, lab.script(SHOWS), env={"ECC_ERRORS": "2"}).exits(0)
    assert "device 0 (GPU-aa00) is unhealthy: uncorrected ECC errors: 2" in agent.err
    assert agent.facts[0]["visible"] == "1,2,3"


def test_a_host_that_shows_fewer_gpus_is_refused_unless_that_is_meant(lab):
    script = lab.script(SHOWS)
    lab.cue("finish")
    lab.serve()
    short = lab.agent("b", script, env={"CUDA_VISIBLE_DEVICES": "3"})
    short.wait_for("waiting for 1 more host")
    full = lab.agent("a", script, env={"CUDA_VISIBLE_DEVICES": "0,1,2"})
    short.is_refused("host b shows 1 device, but a shows 3")
    meant = lab.agent("b", "--devices-per-host", 1, script)
    assert meant.exits(0).facts == [{"rank": 3, "visible": "3", "order": "PCI_BUS_ID"}]
    full.exits(0)


@pytest.mark.frameworks(True)
def test_each_worker_selects_its_assigned_gpu_whatever_its_variables_say(lab):
    lab.library("fake", (ROOT / "tests/support/fake_cuda.py").read_text())
    script = lab.script("""
        import os, cues, fake
        from meshcoord._agent_link import AgentLink
        from meshcoord._identity import find_identity
        from meshcoord._runtimes.torch.device import select_device

        os.environ["LOCAL_RANK"] = "3"
        fake.fake_cuda(setattr, 4)
        cues.tell(device=str(select_device(find_identity(AgentLink.find()), None).device))
    """)
    facts = lab.meshrun("--nproc-per-node", 2, script).exits(0).facts
    assert [told["device"] for told in facts] == ["cuda:0", "cuda:1"]


def test_a_host_whose_gpu_breaks_is_set_aside_at_its_first_failure(lab):
    script = lab.script("""
        import os, cues
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            cues.wait("first GPU breaks")
            raise RuntimeError("CUDA error")
    """)
    lab.serve()
    flags = ("--nproc-per-node", 1, "--max-restarts", 1, script)
    a = lab.agent("a", *flags, nnodes=1)
    a.wait_for("generation 0")
    lab.agent("b", *flags, nnodes=1).wait_for("as a spare")
    lab.cue("first GPU breaks")
    assert "a is set aside, as a spare of last resort: its device 0 is unhealthy" in a.exits(0).err


def test_a_virtual_local_rank_is_0_on_a_gpu_of_its_own(lab):
    script = lab.script("import os, cues; cues.tell(**os.environ)")
    flags = ("--virtual-local-rank", "--nproc-per-node", "gpu")
    facts = lab.meshrun(*flags, script, env={"CUDA_VISIBLE_DEVICES": "3,1"}).exits(0).facts
    assert [(f["LOCAL_RANK"], f["CUDA_VISIBLE_DEVICES"]) for f in facts] == [("0", "3"), ("0", "1")]


def test_numa_binding_gives_a_worker_its_cpus_before_its_imports(lab):
    cpu = max(os.sched_getaffinity(0))
    lab.write("system/node/node1/cpulist", f"{cpu}\n")
    lab.library("library", "import os; CPUS = list(os.sched_getaffinity(0))")
    lab.library(
        "sitecustomize",
        """
        import pathlib, sys
        if sys.argv[0].endswith("meshrun"):
            from meshcoord_agent.devices import numa, pci_bus
            numa.SYSTEM, pci_bus.numa_node = pathlib.Path("system"), lambda address: 1
        """,
    )
    script = lab.script("""
        import os, cues, library
        cues.tell(cpus=library.CPUS)
    """)
    flags = ("--numa-binding", "node", "--nproc-per-node", 1, "--preload", "library")
    assert lab.meshrun(*flags, script).exits(0).facts == [{"rank": 0, "cpus": [cpu]}]


def test_a_host_whose_worker_aborts_with_an_ecc_error_is_set_aside_at_once(lab):
    """NVML shows nothing here, so the worker's last words are the only evidence."""
    script = lab.script("""
        import os, sys, cues
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            cues.wait("break")
            print("  what():  CUDA error: uncorrectable ECC error encountered", file=sys.stderr)
            print("frame #0: c10::Error::Error()\\n" * 20, file=sys.stderr)
            os.abort()
    """)
    lab.serve()
    flags = ("--nproc-per-node", 1, "--max-restarts", 1, script)
    a = lab.agent("a", *flags, nnodes=1)
    a.wait_for("generation 0")
    lab.agent("b", *flags, nnodes=1).wait_for("as a spare")
    lab.cue("break")
    assert "a is set aside, as a spare of last resort: its hardware has failed" in a.exits(0).err
    cause = lab.why()["cause"]
    assert cause["message"].endswith("SIGABRT: CUDA error: uncorrectable ECC error encountered")
    assert cause["hardware"]
