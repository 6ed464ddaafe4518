"""Giving a restored DDP model the buckets that it had. All of this is torch's private API.

DDP's first step has one order of buckets, and later steps have that in which the gradients came.
Among three or more ranks, an element's place in its bucket decides the order of its sum. So the
first step after a restore would round in another way than the same step of an undisturbed run.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from meshcoord_hooks.features import Feature

_FEATURE = Feature("rounding DDP's first sums after a restore as an undisturbed run would")

_orders: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()


def gradient_order(ddp: Any) -> list[int]:
    """The parameters' indices in its final buckets. Empty if it has none, or they don't matter."""
    with _FEATURE:
        return _gradient_order(ddp) if _FEATURE.is_on else []
    return []


def why_no_replay(ddp: Any, order: Sequence[int]) -> str:
    with _FEATURE:
        return _why_no_replay(ddp, order)
    return "this version of torch keeps its buckets in another way"


def _gradient_order(ddp: Any) -> list[int]:
    if ddp.process_group.size() <= 2 or ddp.find_unused_parameters or ddp.static_graph:
        return []
    if not _orders.get(ddp):
        # Its next forward pass would do both. The first is a broadcast, once.
        if ddp.reducer._rebuild_buckets():
            ddp._has_rebuilt_buckets = True
            ddp.logger.set_runtime_stats_and_log()
        indices = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
        _orders[ddp] = list(map(int, re.findall(r"\d+", indices)))
    return _orders[ddp]


def _why_no_replay(ddp: Any, order: Sequence[int]) -> str:
    parameters = _trained(ddp)
    for name in ("prepare_for_forward", "prepare_for_backward", "_rebuild_buckets"):
        getattr(ddp.reducer, name)  # Half a replay couldn't be undone.
    if not order:
        is_unknown = ddp.static_graph and ddp.process_group.size() > 2
        return "it has static_graph, and so finds its buckets anew" if is_unknown else ""
    if ddp._has_rebuilt_buckets:
        return "" if gradient_order(ddp) == list(order) else "it has settled on other buckets"
    if ddp._comm_hooks or any(
        each._backward_hooks
        or each._post_accumulate_grad_hooks
        or hasattr(each, "_in_backward_optimizers")
        for each in parameters
    ):
        return "its gradients have hooks"
    if any(getattr(module, "sparse", False) is True for module in ddp.modules()):
        return "it has sparse gradients"
    return "" if sorted(order) == list(range(len(parameters))) else "it trains other parameters"


def replay(ddp: Any, order: Sequence[int]) -> None:
    """Have it reduce zeros in this order. The script's own hooks must not be there to see them."""
    if ddp._has_rebuilt_buckets:
        return
    parameters = _trained(ddp)
    gradients = [each.grad for each in parameters]
    ddp.zero_grad()
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    for index in order:
        parameters[index].backward(torch.zeros_like(parameters[index]))
    for each, gradient in zip(parameters, gradients, strict=True):
        each.grad = gradient
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    _orders[ddp] = list(order)


def _trained(ddp: Any) -> list[Any]:
    named = ddp.module.named_parameters()
    return [p for name, p in named if p.requires_grad and name not in ddp.parameters_to_ignore]
