"""Which device a torch worker uses."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch

from meshcoord._identity import WorkerIdentity
from meshcoord._runtimes.torch import private
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import DeviceKind
from meshcoord_protocol.text import count


@dataclass(frozen=True)
class Selection:
    device: torch.device
    # If it was a guess: the number of GPUs that every host is taken to have.
    assumed_per_host: int | None = None


def select_device(identity: WorkerIdentity, backend: str | None) -> Selection:
    """The script's choice; else the assignment; else the launcher's local rank; else a guess."""
    if not _uses_cuda(identity, backend):
        return Selection(torch.device("cpu"))
    visible, expected = torch.cuda.device_count(), identity.local_rank
    # A wrapper, or the scheduler, may have left each worker with a single GPU of its own.
    if expected is not None and visible == 1:
        expected = 0
    assumed = None

    if (index := private.gpu_selected_by_script()) is not None:
        if expected not in (None, index):
            warnings.warn(
                f"rank {identity.rank} keeps cuda:{index}, which the script selected, "
                f"though its launcher meant it to use cuda:{expected}.",
                stacklevel=2,
            )
    elif expected is not None:
        if (index := expected) >= visible:
            raise UsageError(
                f"rank {identity.rank} is to use cuda:{index}, but it sees {count(visible, 'GPU')}."
            )
    else:
        index, assumed = _guess(identity, visible), visible
    torch.cuda.set_device(index)
    return Selection(torch.device("cuda", index), assumed)


def device_identity(device: torch.device) -> str:
    """The same in every process that can see this GPU, whatever its number is there."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def _uses_cuda(identity: WorkerIdentity, backend: str | None) -> bool:
    if identity.spec is None:
        in_use = backend != "gloo" or torch.cuda.is_initialized()
        return in_use and torch.cuda.is_available()
    if identity.spec.device is DeviceKind.CUDA and not torch.cuda.is_available():
        raise UsageError(f"this host has GPUs, but torch can't use them. {_remedy()}")
    return identity.spec.device is DeviceKind.CUDA


def _remedy() -> str:
    if not (torch.version.cuda or torch.version.hip):
        return "Install a CUDA or ROCm build of torch, or run with --device cpu."
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    return (
        f"It is built for {build}, so the driver may be too old for that, or a GPU may need a "
        f"reset: see {'nvidia-smi' if torch.version.cuda else 'amd-smi'}."
    )


def _guess(identity: WorkerIdentity, visible: int) -> int:
    if identity.world_size > visible and identity.world_size % visible:
        raise UsageError(
            f"{identity.world_size} ranks don't fill hosts of {count(visible, 'GPU')} evenly, so "
            "we can't tell which is ours. Set LOCAL_RANK, or call torch.cuda.set_device() first."
        )
    warnings.warn(
        f"nothing says which GPU rank {identity.rank} should use, so it takes "
        f"cuda:{identity.rank % visible}, its rank modulo {visible}. Set LOCAL_RANK to be sure.",
        stacklevel=2,
    )
    return identity.rank % visible
