"""Tensors that are made of others, as a `Family`: sparse and quantized ones, and wrappers."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.torch import dtensors
from meshcoord._snapshots.values import classes
from meshcoord._snapshots.values.containers import Container, Make

_CONTEXT = "__context__"
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)


def take_apart(value: Any) -> Container | None:
    if not isinstance(value, torch.Tensor) or dtensors.is_dense(dtensors.local_or_whole(value)):
        return None
    tensor: Any = value
    if torch.nn.parameter.is_lazy(tensor):
        return Container("lazy tensor", {}, needs_template=True, is_one_value=True)
    details: dict[str, Any] = {"shape": list(tensor.shape)}
    if dtensors.is_dtensor(tensor):
        kind, parts = "spread wrapper", {"local": dtensors.local_tensor(tensor)}
        details["local"] = list(parts["local"].shape)
    elif hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        kind, parts = "wrapper", {name: getattr(tensor, name) for name in names}
        parts[_CONTEXT] = context
        details |= {"class": classes.name_of(type(tensor)), "stride": list(tensor.stride())}
    elif tensor.is_quantized:
        kind, parts = "quantized", _quantized_parts(tensor)
    elif tensor.layout is torch.strided or tensor.is_mkldnn:
        return None
    else:
        kind, parts = "sparse", _sparse_parts(tensor)
    return Container(
        kind,
        parts,
        details,
        needs_template=kind == "spread wrapper",
        is_one_value=True,
        is_wrapper=kind.endswith("wrapper"),
    )


def maker(kind: str, details: dict[str, Any], like: Any) -> Make:
    if kind == "lazy tensor":
        if not isinstance(like, torch.Tensor):
            raise Misfit("is a lazy tensor in the snapshot, but not in the script")
        return lambda *_: like
    if kind == "spread wrapper":
        local = dtensors.local_tensor(like) if dtensors.is_dtensor(like) else None
        if local is None or list(local.shape) != details["local"]:
            raise Misfit("wraps other tensors, and so can't be sharded in another way")
        return lambda parts, _: (
            like if parts["local"] is local else dtensors.around(parts["local"], like)
        )
    if kind == "wrapper":
        wrapper = classes.find(details["class"], _is_wrapper, like)
        return partial(_make_wrapper, wrapper, details, like)

    def make(parts: dict[str, Any], in_place: bool) -> Any:
        made = _quantized(parts) if kind == "quantized" else _sparse(parts, details["shape"])
        is_alike = isinstance(like, torch.Tensor) and _traits(like) == _traits(made)
        if in_place and made.is_sparse and is_alike:
            with torch.no_grad():
                return like.copy_(made)
        return made

    return make


def _traits(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.layout


def _is_wrapper(kind: type) -> bool:
    return issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_unflatten__")


def _make_wrapper(
    wrapper: Any, details: dict[str, Any], like: Any, parts: dict[str, Any], _: bool
) -> Any:
    context = parts.pop(_CONTEXT)
    if type(like) is wrapper and all(getattr(like, n, None) is part for n, part in parts.items()):
        return like
    shape, stride = torch.Size(details["shape"]), tuple(details["stride"])
    return wrapper.__tensor_unflatten__(parts, context, shape, stride)


def _sparse_parts(tensor: Any) -> dict[str, Any]:
    tensor, layout = tensor.detach(), tensor.layout
    if tensor.is_sparse:
        # Summing its duplicates now would change the order of later sums.
        parts = {"indices": [tensor._indices()], "values": tensor._values()}
        return parts | {"layout": layout, "is_coalesced": tensor.is_coalesced()}
    if layout in _BY_ROWS:
        indices = [tensor.crow_indices(), tensor.col_indices()]
    else:
        indices = [tensor.ccol_indices(), tensor.row_indices()]
    return {"indices": indices, "values": tensor.values(), "layout": layout}


def _sparse(parts: dict[str, Any], shape: list[int]) -> Any:
    arguments: Any = (*parts["indices"], parts["values"], shape)
    if parts["layout"] is torch.sparse_coo:
        is_coalesced = parts["is_coalesced"]
        return torch.sparse_coo_tensor(
            *arguments, is_coalesced=is_coalesced, check_invariants=False
        )
    return torch.sparse_compressed_tensor(
        *arguments, layout=parts["layout"], check_invariants=False
    )


def _quantized_parts(tensor: Any) -> dict[str, Any]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise ValueError(f"is a tensor of {tensor.dtype}")
    if tensor.qscheme() is torch.per_tensor_affine:
        return {"integers": tensor.int_repr(), "scale": [tensor.q_scale(), tensor.q_zero_point()]}
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {"integers": tensor.int_repr(), "scale": [scales, zeros, tensor.q_per_channel_axis()]}


def _quantized(parts: dict[str, Any]) -> Any:
    if len(parts["scale"]) == 2:
        return torch._make_per_tensor_quantized_tensor(parts["integers"], *parts["scale"])
    return torch._make_per_channel_quantized_tensor(parts["integers"], *parts["scale"])
