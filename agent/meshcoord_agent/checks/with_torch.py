"""A check's matmul and collectives in torch: `measuring.Framework`, on NCCL or Gloo."""

from __future__ import annotations

import ctypes
import functools
import socket
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from meshcoord_agent.checks.measuring import AllReduce, Multiply, Reducer
from meshcoord_hooks.torch import gloo

_TIMEOUTS = {"cpu": timedelta(seconds=10), "cuda": timedelta(seconds=60)}


def multiplier(kind: str, device: int, data: bytes, side: int) -> tuple[Multiply, str]:
    where = _select(kind, device)
    torch.set_float32_matmul_precision("high" if kind == "cuda" else "highest")  # Tensor cores.
    values = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(where)
    matrix = (values % 17).float().reshape(side, side) - 8

    def multiply(wants_product: bool) -> bytes:
        product = matrix @ matrix
        _wait_for(where)
        if not wants_product:
            return b""
        product = product.cpu() + 0  # That makes -0 into 0.
        return ctypes.string_at(product.data_ptr(), product.nbytes)

    is_gpu = kind == "cuda"
    return multiply, torch.cuda.get_device_name(where) if is_gpu else "cpu"


def join_pair(task: dict[str, Any], listener: socket.socket | None) -> Reducer:
    peer, kind = task["peer"], task["device"]
    gloo.wrap(torch)
    store = dist.TCPStore(
        *(peer["address"], peer["port"]),
        is_master=listener is not None,
        timeout=_TIMEOUTS[kind],
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )
    return functools.partial(_reducer, store, 0 if peer["is_first"] else 1, kind)


def _reducer(store: dist.Store, rank: int, kind: str, device: int) -> AllReduce:
    """Each device gets a world that is bound to it, as its worker would. NCCL would guess one."""
    if dist.is_initialized():
        dist.destroy_process_group()
    where = _select(kind, device)
    dist.init_process_group(
        "nccl" if kind == "cuda" else "gloo",
        store=dist.PrefixStore(str(device), store),
        rank=rank,
        world_size=2,
        timeout=_TIMEOUTS[kind],
        device_id=where if kind == "cuda" else None,
    )

    def all_reduce(floats: int, value: float) -> tuple[float, float, float]:
        tensor = torch.full((floats,), value, device=where)
        _wait_for(where)
        began = time.perf_counter()
        dist.all_reduce(tensor)
        _wait_for(where)
        return time.perf_counter() - began, float(tensor.min()), float(tensor.max())

    return all_reduce


def _select(kind: str, device: int) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(device)
    return torch.device("cuda", device)


def _wait_for(where: torch.device) -> None:
    if where.type == "cuda":
        torch.cuda.synchronize(where)
