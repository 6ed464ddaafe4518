"""Jobs of two hosts on one GPU, or on the CPU to check the cases themselves.

NCCL refuses two ranks on one GPU only if their hosts' hashes are equal (src/init.cc), and
NCCL_HOSTID replaces that hash (src/misc/utils.cc). So these ranks use real NCCL, over sockets.
"""

import os

import pytest

from tests.support.harness import free_port

DEVICE = os.environ.get("TESTS_DEVICE", "cpu")
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU has this")

# The coordinator gives no GPU to two hosts. To it, each host's must look like another.
_GPU_OF_ITS_OWN = """
    import importlib, os, sys
    if sys.argv[0].endswith("meshrun") and "NCCL_HOSTID" in os.environ:
        gpus = importlib.import_module("meshcoord_agent.devices.gpus")
        real = gpus.Accelerator
        gpus.Accelerator = lambda n, id, *rest: real(n, id + os.environ["NCCL_HOSTID"], *rest)
"""


class Jobs:
    def __init__(self, lab):
        self.lab = lab
        if DEVICE == "cuda":
            lab.environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        lab.environment |= {
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "NCCL_MNNVL_ENABLE": "0",
            "NCCL_NVLS_ENABLE": "0",
            "NCCL_DEBUG": "WARN",
            "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.2",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DEVICE": DEVICE,
        }
        lab.library("sitecustomize", _GPU_OF_ITS_OWN)

    def launch(self, *arguments):
        """Host a has rank 0, and b has rank 1."""
        self.lab.serve()
        arguments = ("--device", DEVICE, "--devices-per-host", 1, *arguments)
        return [
            self.lab.agent(host, "--node-rank", rank, *arguments, env={"NCCL_HOSTID": host})
            for rank, host in enumerate("ab")
        ]

    def launch_with_torchrun(self, *arguments):
        torchrun = ("-m", "torch.distributed.run", "--nnodes", 2, "--master-port", free_port())
        return [
            self.lab.python(*torchrun, "--node-rank", rank, *arguments, env={"NCCL_HOSTID": host})
            for rank, host in enumerate("ab")
        ]

    def start(self, script, *flags):
        return self.launch(*flags, self.lab.script(script))

    def run(self, script, *flags):
        """What every rank has told, once the job has succeeded."""
        return [told for agent in self.start(script, *flags) for told in agent.exits(0).facts]
