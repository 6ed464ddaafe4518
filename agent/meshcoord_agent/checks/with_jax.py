"""A check's matmul and collectives in JAX: `measuring.Framework`."""

from __future__ import annotations

import os
import socket
import time
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from meshcoord._runtimes.jax import private
from meshcoord_agent.checks.measuring import AllReduce, Multiply, Reducer
from meshcoord_protocol.address import Address, is_loopback

_START_SECONDS = 20


def multiplier(kind: str, device: int, data: bytes, side: int) -> tuple[Multiply, str]:
    jax.config.update("jax_platforms", "cpu" if kind == "cpu" else None)
    where = jax.local_devices()[device]
    values = (np.frombuffer(data, np.uint8) % 17).astype(np.float32).reshape(side, side) - 8
    matrix = jax.device_put(values, where)

    def multiply(wants_product: bool) -> bytes:
        product = (matrix @ matrix).block_until_ready()
        return bytes((np.asarray(product) + 0).tobytes()) if wants_product else b""

    return multiply, where.device_kind


def join_pair(task: dict[str, Any], listener: socket.socket | None) -> Reducer:
    peer = task["peer"]
    address = str(Address(peer["address"], peer["port"]))
    if listener:
        listener.close()  # JAX's service opens the port itself.
    os.environ["no_grpc_proxy"] = peer["address"]  # noqa: SIM112
    jax.config.update("jax_platforms", "cpu" if task["device"] == "cpu" else None)
    private.bind_cpu_collectives_to(task["address"])
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=0 if peer["is_first"] else 1,
        cluster_detection_method="deactivate",
        initialization_timeout=_START_SECONDS,
        coordinator_bind_address=address if is_loopback(peer["address"]) else None,
    )
    return _reducer


def _reducer(device: int) -> AllReduce:
    pair = [jax.local_devices(process)[device] for process in (0, 1)]
    mesh = Mesh(np.array(pair), ("pair",))
    apart, alike = (NamedSharding(mesh, spec) for spec in (PartitionSpec("pair"), PartitionSpec()))
    add = jax.jit(lambda rows: rows.sum(axis=0), out_shardings=alike)
    compiled: set[int] = set()

    def all_reduce(floats: int, value: float) -> tuple[float, float, float]:
        ours = np.full((1, floats), value, np.float32)
        rows = jax.make_array_from_process_local_data(apart, ours, (2, floats))
        (rows if floats in compiled else add(rows)).block_until_ready()
        compiled.add(floats)
        began = time.perf_counter()
        total = add(rows).block_until_ready()
        seconds, sums = time.perf_counter() - began, np.asarray(total.addressable_data(0))
        return seconds, float(sums.min()), float(sums.max())

    return all_reduce
