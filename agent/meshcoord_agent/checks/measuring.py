"""What a check computes and sends, whichever framework does it."""

from __future__ import annotations

import hashlib
import random
import select
import socket
import time
from collections.abc import Callable
from typing import Any, Protocol

from meshcoord_agent.network.ports import listen_for_workers

_SEED = 0
# By the kind of device: the side of the matrices, for how long to multiply, and the most to send.
_SIDE = {"cpu": 512, "cuda": 4096}
_MATMUL_SECONDS = {"cpu": 0.4, "cuda": 1.0}
_MOST_FLOATS = {"cpu": 2**20, "cuda": 2**26}
_FEWEST_FLOATS = 2**14
# A collective that takes this long shows a link's rate well enough.
_LONG_ENOUGH_SECONDS = 0.05
_MEET_SECONDS = 5.0

# It multiplies on the device. It returns the product's bytes if asked to, and waits in any case.
Multiply = Callable[[bool], bytes]
# It sums this many floats of this value across the pair. It returns the seconds, and the least and
# the greatest sum.
AllReduce = Callable[[int, float], tuple[float, float, float]]
# It connects a device to the other host's of the same number. Only the latest can be used.
Reducer = Callable[[int], AllReduce]


class Failed(Exception):
    """Its message says all."""


class Framework(Protocol):
    def multiplier(self, kind: str, device: int, data: bytes, side: int) -> tuple[Multiply, str]:
        """For a square matrix of these bytes, each modulo 17, less 8. Also the device's model.

        Sums of such numbers are exact in float32, so all sound devices get one product.
        """

    def join_pair(self, task: dict[str, Any], listener: socket.socket | None) -> Reducer:
        """The first of the pair has the `listener`, at which the other has just knocked."""


def matmuls(framework: Framework, task: dict[str, Any]) -> list[tuple[float, str, str]]:
    kind, found = task["device"], []
    side, data = _SIDE[kind], random.Random(_SEED).randbytes(_SIDE[kind] ** 2)
    for device in range(len(task["accelerators"]) or 1):
        multiply, model = framework.multiplier(kind, device, data, side)
        product, times, began = multiply(True), 0, time.perf_counter()
        while (seconds := time.perf_counter() - began) < _MATMUL_SECONDS[kind]:
            multiply(False)
            times += 1
        if multiply(True) != product:
            raise Failed(f"device {device} gives two results for one matmul")
        found.append(
            (2 * side**3 * times / seconds, hashlib.sha256(product).hexdigest()[:16], model)
        )
    return found


def links(framework: Framework, task: dict[str, Any]) -> list[tuple[float]]:
    peer, kind = task["peer"], task["device"]
    if peer["is_first"]:
        reducer = framework.join_pair(task, _await_peer(peer["address"], peer["port"]))
    else:
        _knock(peer["address"], peer["port"])
        reducer = framework.join_pair(task, None)
    return [(_rate(reducer(device), kind),) for device in range(peer["devices"])]


def _rate(all_reduce: AllReduce, kind: str) -> float:
    def timed(floats: int) -> float:
        seconds, *sums = all_reduce(floats, 3.0)
        if sums != [6.0, 6.0]:
            raise Failed("an all_reduce gives a wrong sum")
        return seconds

    def on_either_end(is_so: bool) -> bool:
        return all_reduce(1, float(is_so))[1] > 0

    timed(floats := _FEWEST_FLOATS)  # The first also connects.
    while floats < _MOST_FLOATS[kind] and not on_either_end(timed(floats) > _LONG_ENOUGH_SECONDS):
        floats *= 4
    rate = 4 * floats / min(timed(floats) for _ in range(3))
    on_either_end(True)  # So that neither leaves while the other still sends.
    return rate


def _await_peer(address: str, port: int) -> socket.socket:
    listener = listen_for_workers(address, port)
    if not select.select([listener], [], [], _MEET_SECONDS + 1)[0]:
        raise Failed(f"no connection came to {address} in {_MEET_SECONDS:g} s")
    return listener


def _knock(address: str, port: int) -> None:
    """The frameworks would take minutes to give up, and say less."""
    deadline = time.monotonic() + _MEET_SECONDS
    while True:
        try:
            socket.create_connection((address, port), max(1, deadline - time.monotonic())).close()
            return
        except OSError as error:
            if time.monotonic() >= deadline:
                raise Failed(
                    f"can't connect to {address}: {error.strerror or 'no answer'}"
                ) from None
        time.sleep(0.01)
