"""torch's tensors and DTensors, as a snapshot's `Library`."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from meshcoord._runtimes.torch import cuda_copies, dtensors
from meshcoord._snapshots.values import memory_copies
from meshcoord._snapshots.values.arrays import (
    Array,
    Box,
    Entry,
    Shard,
    Source,
    lengths,
    overlap,
    slices,
    whole,
)

release = cuda_copies.unpin
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def describe(value: Any) -> Array | None:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    local, box, group, may_be_replicated = value, whole(value.shape), None, True
    details: dict[str, Any] = {}
    if _is_dtensor(value):
        spread: Any = value
        if any(placement.is_partial() for placement in spread.placements):
            raise ValueError("is a DTensor with a pending reduction. Call redistribute() on it")
        local, (box, group, details) = dtensors.local_tensor(spread), dtensors.place_of(spread)
        may_be_replicated = any(placement.is_replicate() for placement in spread.placements)
    _check_is_plain(local)
    view = (local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg())
    return Array(
        "torch",
        str(value.dtype).removeprefix("torch."),
        tuple(value.shape),
        [Shard(box, local.nbytes, local, (local.device, local.data_ptr(), view))],
        is_weight=group is not None or value.is_floating_point() or value.is_complex(),
        group=group,
        may_be_replicated=may_be_replicated,
        details={"device": local.device.type, **details},
    )


def fingerprints(shards: Sequence[Any]) -> list[int]:
    # All the GPU's work is queued before we wait for any of it.
    reduced = [cuda_copies.sums(_bytes_of(shard)) if shard.is_cuda else shard for shard in shards]
    on_host = (_bytes_of(each.cpu()) for each in reduced)
    return [
        xxh3_64_intdigest((ctypes.c_char * t.nbytes).from_address(t.data_ptr())) for t in on_host
    ]


@torch.no_grad()
def write(copies: Sequence[tuple[Any, memoryview]], buffer: memoryview) -> None:
    on_gpu = [(data, _tensor_in(to, data.dtype, data.shape)) for data, to in copies if data.is_cuda]
    with cuda_copies.copying(on_gpu, buffer):
        runs = []
        for data, to in (copy for copy in copies if copy[0].is_cpu):
            if _is_its_bytes(data):
                runs.append((memory_copies.address_of(to), data.data_ptr(), len(to)))
            else:
                _tensor_in(to, data.dtype, data.shape).copy_(data)
        memory_copies.copy_all(runs)


def template(entry: Entry, like: Any, others: Sequence[Any]) -> Any:
    shape, dtype, details = entry["shape"], getattr(torch, entry["dtype"]), entry["details"]
    if shape and isinstance(like, torch.Tensor) and list(like.shape) == shape:
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    if "placements" not in details:
        return torch.empty(shape, dtype=dtype, device=details["device"])
    for mesh in (each.device_mesh for each in (like, *others) if _is_dtensor(each)):
        if dtensors.axes_of(mesh) == details["axes"]:
            return dtensors.empty(shape, dtype, mesh, details)
    raise ValueError(
        f"is sharded over axes {details['axes']} in the snapshot, and the script has no tensor "
        "from which to tell its sharding now"
    )


@torch.no_grad()
def load(template: Any, entry: Entry, sources: dict[Box, list[Source]]) -> Any:
    if any(
        n > 1 and not stride for n, stride in zip(template.shape, template.stride(), strict=True)
    ):
        # Its elements share memory, as after expand().
        template = template.clone(memory_format=torch.contiguous_format)
    local = dtensors.local_tensor(template) if _is_dtensor(template) else template
    for box, saved_shards in sources.items():
        pairs = []
        for source in saved_shards:
            saved = _tensor_in(source.read(), local.dtype, lengths(source.box))
            both = overlap(box, source.box)
            pairs.append((saved[slices(both, source.box)], local[slices(both, box)]))
        _copy(pairs)
    return template


def _is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _check_is_plain(tensor: Any) -> None:
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"is on device {tensor.device.type}, and only cpu and cuda can be kept")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError("is a sparse, quantized or nested tensor")
    if tensor.__torch_dispatch__ is not _NO_DISPATCH:
        raise ValueError(f"is a {type(tensor).__name__}, a kind of tensor that can't be kept")


def _is_its_bytes(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def _bytes_of(tensor: Any) -> Any:
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def _tensor_in(memory: memoryview, dtype: Any, shape: Sequence[int]) -> Any:
    return torch.frombuffer(memory, dtype=dtype).view(tuple(shape))


def _copy(pairs: Sequence[tuple[Any, Any]]) -> None:
    """torch's own loop would have the one thread that a worker is usually given."""
    runs = []
    for source, destination in pairs:
        if all(each.is_cpu and _is_its_bytes(each) for each in (source, destination)):
            runs.append((destination.data_ptr(), source.data_ptr(), source.nbytes))
        else:
            destination.copy_(source)
    memory_copies.copy_all(runs)
