"""torch's tensors and DTensors, as a snapshot's `Library`."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.mappings import Mapping
from meshcoord._snapshots.torch import cuda_copies, dtensors
from meshcoord._snapshots.values import classes, memory_copies, plain
from meshcoord._snapshots.values.arrays import (
    Array,
    Box,
    Entry,
    Memory,
    Shard,
    Source,
    lengths,
    overlap,
    slices,
    whole,
)

_LOCAL_RANKS = "cuda:local"


def describe(value: Any) -> Array | None:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    local, box, group, may_be_replicated = value, whole(value.shape), None, True
    details: dict[str, Any] = {}
    if dtensors.is_dtensor(value):
        spread: Any = value
        if any(placement.is_partial() for placement in spread.placements):
            raise ValueError("is a DTensor with a pending reduction. Call redistribute() on it")
        local, (box, group, details) = dtensors.local_tensor(spread), dtensors.place_of(spread)
        may_be_replicated = any(placement.is_replicate() for placement in spread.placements)
    if not dtensors.is_dense(local):
        _check_is_compound(local)
        return None
    if not (local.is_cpu or local.is_cuda):
        raise ValueError(f"is on device {local.device.type}, and only cpu and cuda can be kept")

    details = {"device": "cpu" if local.is_cpu else _name_of_gpu(local.device), **details}
    if not local.is_contiguous():
        details["stride"] = local.stride()
    if value.requires_grad:
        details["requires_grad"] = True
    if type(value) is not torch.Tensor and group is None:
        details["class"] = classes.name_of(type(value))
    if group is None and vars(value) and (attributes := _plain_attributes(value)):
        details["attributes"] = attributes
    view = (local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg())
    return Array(
        "torch",
        str(value.dtype).removeprefix("torch."),
        tuple(value.shape),
        [Shard(box, local.nbytes, local, (local.device, local.data_ptr(), view))],
        has_floats=value.is_floating_point() or value.is_complex(),
        group=group,
        may_be_replicated=may_be_replicated,
        is_parameter=value.requires_grad and value.is_leaf,
        memory=_memory_of(local),
        details=details,
    )


def have_nan(shards: Sequence[Any]) -> list[bool]:
    # The largest element is NaN if any is, and finding it takes no memory.
    maxima: list[Any] = [_largest(shard) if shard.is_cuda else None for shard in shards]
    on_cpu = [number for number, shard in enumerate(shards) if shard.is_cpu]

    def look(share: int, threads: int) -> None:
        for number in on_cpu[share::threads]:
            maxima[number] = _largest(shards[number])

    memory_copies.in_shares(look, sum(shards[number].nbytes for number in on_cpu))
    if len(on_cpu) < len(shards):
        # All the GPU's work is queued before we wait for any of it.
        device = next(shard.device for shard in shards if shard.is_cuda)
        maxima = torch.stack([each.to(device, torch.float32) for each in maxima]).tolist()
    return [math.isnan(each) for each in maxima]


def fingerprints(shards: Sequence[Any]) -> list[int]:
    # All the GPU's work is queued before we wait for any of it.
    reduced = [cuda_copies.digest(bytes_of(shard)) if shard.is_cuda else shard for shard in shards]
    on_host = (bytes_of(each.cpu()) for each in reduced)
    return [
        xxh3_64_intdigest((ctypes.c_char * t.nbytes).from_address(t.data_ptr())) for t in on_host
    ]


@torch.no_grad()
def write(copies: Sequence[tuple[Any, memoryview]], buffer: Mapping) -> None:
    on_gpu = [(data, _tensor_in(to, data.dtype, data.shape)) for data, to in copies if data.is_cuda]
    with cuda_copies.copying(on_gpu, buffer):
        runs = []
        for data, to in (copy for copy in copies if copy[0].is_cpu):
            if _is_its_bytes(data):
                runs.append((memory_copies.address_of(to), data.data_ptr(), len(to)))
            else:
                _tensor_in(to, data.dtype, data.shape).copy_(data)
        memory_copies.copy_all(runs)


def frozen(shard: Any) -> Any:
    return shard.detach().clone()


def template(entry: Entry, like: Any, others: Sequence[Any]) -> Any:
    details, made = entry["details"], _empty(entry, like, others)
    if name := details.get("class"):
        kind = classes.find(name, lambda found: issubclass(found, torch.Tensor), like)
        made = torch.Tensor._make_subclass(kind, made)
    return made.requires_grad_("requires_grad" in details)


def weak_reference(value: Any) -> Callable[[], object]:
    reference = weakref.ref(dtensors.local_or_whole(value).untyped_storage())
    return lambda: reference() is not None


def view(whole: Any, entry: Entry) -> Any:
    shape, offset = entry["shape"], Memory(*entry["memory"]).offset // whole.element_size()
    stride = entry["details"].get("stride") or torch.empty(shape, device="meta").stride()
    return whole.detach().as_strided(shape, stride, whole.storage_offset() + offset)


@torch.no_grad()
def load(template: Any, entry: Entry, sources: dict[Box, list[Source]]) -> Any:
    if any(
        n > 1 and not stride for n, stride in zip(template.shape, template.stride(), strict=True)
    ):
        # Its elements share memory, as after expand().
        template = template.clone(memory_format=torch.contiguous_format)
    local = dtensors.local_or_whole(template)
    for box, saved_shards in sources.items():
        pairs = []
        for source in saved_shards:
            saved = _tensor_in(source.read(), local.dtype, lengths(source.box))
            both = overlap(box, source.box)
            pairs.append((saved[slices(both, source.box)], local[slices(both, box)]))
        _copy(pairs)
    for name, value in entry["details"].get("attributes", {}).items():
        vars(template)[name] = plain.decode(value)
    return template


def _empty(entry: Entry, like: Any, others: Sequence[Any]) -> Any:
    shape, dtype, details = entry["shape"], getattr(torch, entry["dtype"]), entry["details"]
    device, local = _device_named(details["device"]), dtensors.local_or_whole(like)
    if dtensors.is_dense(local) and local.device.type == device.type:
        device = local.device
        if shape and list(like.shape) == shape and (like is not local or "placements" in details):
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
    if "placements" not in details:
        if not (stride := details.get("stride")):
            return torch.empty(shape, dtype=dtype, device=device)
        # The order in memory can decide the order of sums.
        layout = torch.empty_strided(shape, stride, device="meta")
        return torch.empty_like(layout, dtype=dtype, device=device)
    for mesh in (each.device_mesh for each in chain([like], others) if dtensors.is_dtensor(each)):
        if dtensors.axes_of(mesh) == details["axes"]:
            return dtensors.empty(shape, dtype, mesh, details)
    raise Misfit(
        f"is sharded over axes {details['axes']} in the snapshot, and the script has no tensor "
        "from which to tell its sharding now"
    )


def _plain_attributes(tensor: Any) -> dict[str, Any]:
    """Private ones are libraries' notes on this process's own tensor."""
    attributes: dict[str, Any] = {}
    for name, value in vars(tensor).items():
        with contextlib.suppress(plain.NotPlain):
            attributes |= {} if name.startswith("_") else {name: plain.encode(value)}
    return attributes


def _name_of_gpu(device: Any) -> str:
    """Another rank may restore it, so a rank's own GPU isn't named by its index."""
    if device.index == torch.cuda.current_device():
        return "cuda"
    return _LOCAL_RANKS if str(device.index) == os.environ.get("LOCAL_RANK") else str(device)


def _device_named(name: str) -> Any:
    return torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if name == _LOCAL_RANKS else name)


def _memory_of(tensor: Any) -> Memory | None:
    if not (size := tensor.nbytes):
        return None
    item, start = tensor.element_size(), tensor.data_ptr()
    if not tensor.is_contiguous():
        reaches = ((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = (sum(reaches) + 1) * item
    offset, in_all = tensor.storage_offset() * item, tensor.untyped_storage().nbytes()
    return Memory(
        "cpu" if tensor.is_cpu else str(tensor.device), start, start + size, offset, in_all
    )


def _check_is_compound(tensor: Any) -> None:
    is_sparse = tensor.layout is not torch.strided and not tensor.is_mkldnn
    can_be_taken_apart = hasattr(tensor, "__tensor_flatten__") or is_sparse or tensor.is_quantized
    if tensor.is_nested or not can_be_taken_apart:
        raise ValueError(f"is a {type(tensor).__name__}, of a kind that can't be kept")


def _largest(tensor: Any) -> Any:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.element_size() == 1:  # torch can't compare these, and of some it can't even convert.
        is_float8 = "float8" in str(tensor.dtype)
        tensor = tensor.bfloat16() if is_float8 else torch.zeros((), device=tensor.device)
    return tensor.max()


def _is_its_bytes(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def bytes_of(tensor: Any) -> Any:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Not view(-1), which leaves a single element's stride as it is.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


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
