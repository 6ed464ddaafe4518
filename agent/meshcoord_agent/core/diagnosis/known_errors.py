"""The errors of runtimes and drivers that say whose fault a failure is."""

from __future__ import annotations

import re
from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple


class Fault(Enum):
    """Whose it is. Where a worker's output shows several, the earliest of these counts."""

    # This host's. It will happen again there, whatever runs.
    HARDWARE = auto()
    # The script's, or one of its kernels'. It would happen on any host.
    SCRIPT = auto()
    # Either end of a link gets it, so the worker is a suspect and no more.
    LINK = auto()
    # Another rank's, which this one has lost.
    PEER = auto()


class KnownError(NamedTuple):
    fault: Fault
    pattern: str
    source: str


_CUDART = "libcudart, cudaGetErrorString"
_DRIVER = "CUDA's driver, cuGetErrorName, as XLA prints it"
_NCCL_GROUP = "torch, ProcessGroupNCCL.cpp"
_NEW_NCCL = "torch from 2.15 on, c10d/nccl2"
_ROCR = "ROCR-Runtime, core/runtime/runtime.cpp"

# Ranks have given one collective different sizes.
MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes")
FAR_END = re.compile(r"completion from peer ([0-9a-f.:]+)")

# Apart from PEER's, each leaves a process unable to use its device. So it can't be one that the
# script has handled, as running out of memory can.
KNOWN_ERRORS = (
    KnownError(Fault.HARDWARE, "uncorrectable ECC error encountered", _CUDART),
    KnownError(Fault.HARDWARE, "uncorrectable NVLink error detected", _CUDART),
    # The NVLink fabric isn't up.
    KnownError(
        Fault.HARDWARE,
        r"(CUDA error:|Error 802:|Cuda failure.*) '?system not yet initialized",
        _CUDART,
    ),
    KnownError(Fault.HARDWARE, "CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE", _DRIVER),
    KnownError(Fault.HARDWARE, "CUDA_ERROR_SYSTEM_NOT_READY", _DRIVER),
    KnownError(Fault.HARDWARE, "HW Exception by GPU node.* reason :ECC", _ROCR),
    KnownError(Fault.SCRIPT, "an illegal memory access was encountered", _CUDART),
    KnownError(Fault.SCRIPT, "an illegal instruction was encountered", _CUDART),
    KnownError(Fault.SCRIPT, "device-side assert triggered", _CUDART),
    KnownError(Fault.SCRIPT, "(CUDA|HIP) error: misaligned address", _CUDART),
    # A sick GPU gives this too. NVML tells which it is.
    KnownError(Fault.SCRIPT, "unspecified launch failure", _CUDART),
    KnownError(Fault.SCRIPT, "CUDA_ERROR_(ILLEGAL_ADDRESS|ASSERT|LAUNCH_FAILED)", _DRIVER),
    KnownError(Fault.SCRIPT, "Memory access fault by GPU node", _ROCR),
    KnownError(Fault.SCRIPT, "HW Exception by GPU node.* reason :GPU Hang", _ROCR),
    KnownError(Fault.SCRIPT, MISMATCH.pattern, "Gloo, transport/tcp/pair.cc"),
    KnownError(Fault.LINK, "NET/IB ?: Got completion from peer", "NCCL, net_ib/p2p.cc"),
    KnownError(Fault.LINK, "Invalid access of peer GPU memory over nvlink", _CUDART),
    KnownError(Fault.LINK, "CUDA_ERROR_CONTAINED", _DRIVER),
    KnownError(Fault.PEER, r"Connection closed by peer \[", "Gloo, transport/tcp/pair.cc"),
    KnownError(Fault.PEER, "/gloo/transport/", "Gloo, which names the file of each error"),
    KnownError(Fault.PEER, "Gloo connectFullMesh failed", "torch, ProcessGroupGloo.cpp"),
    KnownError(Fault.PEER, "DistNetworkError|DistStoreError", "torch, the TCPStore's exceptions"),
    KnownError(Fault.PEER, "ncclRemoteError", "torch, NCCLUtils.cpp"),
    KnownError(Fault.PEER, "NCCL communicator was aborted", "torch, NCCLUtils.cpp"),
    KnownError(Fault.PEER, "remote process exited", "NCCL, src/init.cc"),
    KnownError(
        Fault.PEER, r"(socket\w+Connect|connect to ).*Connection refused", "NCCL, os/linux.cc"
    ),
    KnownError(Fault.PEER, "collective operation timeout", _NCCL_GROUP),
    KnownError(Fault.PEER, "dump debug info, due to collective timeout", _NCCL_GROUP),
    KnownError(Fault.PEER, "timeout watchdog detected operation timeout", _NEW_NCCL),
    KnownError(Fault.PEER, "NCCL operation timed out", _NEW_NCCL),
    KnownError(Fault.PEER, "due to timeout - collective operation timed out", _NEW_NCCL),
    KnownError(Fault.PEER, "failed to pass monitoredBarrier", "torch, ProcessGroupGloo.cpp"),
    KnownError(Fault.PEER, "retrieving ncclUniqueId from", _NCCL_GROUP),
    KnownError(Fault.PEER, "JAX distributed service detected fatal errors", "jaxlib, its client"),
    # Every worker of a slice gets these, whichever is at fault.
    KnownError(Fault.PEER, "anomalous TPUworker process is detected", "libtpu, in users' logs"),
    KnownError(Fault.PEER, "Detected failure SLICE_FAILURE_", "libtpu, in MaxText's guide"),
    KnownError(Fault.PEER, "BarrierTimeout|DecisionFailed", "meshcoord's own exceptions"),
)

# Among the errors that show a lost peer, those of a rank that has given up waiting for it.
TIMEOUT = re.compile(r"timed out|timeout(?! watchdog)|monitoredBarrier", re.IGNORECASE)

_PATTERNS = {
    fault: re.compile("|".join(row.pattern for row in KNOWN_ERRORS if row.fault is fault))
    for fault in Fault
}


def find_known_error(
    text: str, among: Collection[Fault] = tuple(Fault)
) -> tuple[Fault | None, str]:
    """The fault that the text shows, if any, and the first line that shows it."""
    for fault, pattern in _PATTERNS.items():
        if fault in among and (found := pattern.search(text)):
            start = text.rfind("\n", 0, found.start()) + 1
            return fault, text[start:].partition("\n")[0]
    return None, ""
