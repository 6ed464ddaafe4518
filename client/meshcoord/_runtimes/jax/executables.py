"""The agent's memory, as storage for JAX's compilation cache."""

from __future__ import annotations

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from meshcoord._agent_link import AgentLink
from meshcoord._agent_requests import Requests
from meshcoord_protocol.compiled import (
    EXECUTABLES,
    MOST_FILE_BYTES,
    CompiledFile,
    CompiledFiles,
    CompileRequest,
    GetCompiled,
    ListCompiled,
)
from meshcoord_protocol.errors import Unavailable

# These platforms' processes compile each on its own.
_INDEPENDENT = ("cpu", "tpu")
# Begins the names of the executables that all processes compile together.
_JOINT = "joint-"
_VERDICT, _DIGEST = "meshcoord/executables/verdict", "meshcoord/executables/of/"
_AGREEING_SECONDS = 30.0

_lock = threading.RLock()


class Storage:
    def __init__(self, prefix: str = "", may_read: Callable[[str], bool] = bool) -> None:
        self._prefix, self._may_read = prefix, may_read

    def get(self, key: str) -> bytes | None:
        path = self._prefix + key
        files = _ask(GetCompiled(EXECUTABLES, path)) if self._may_read(path) else ()
        return files[0].data if files else None

    def put(self, key: str, value: bytes) -> None:
        if len(value) <= MOST_FILE_BYTES:
            _ask(CompiledFile(EXECUTABLES, self._prefix + key, value))


def storage_for(platform: str, devices: Iterable[Any], distributed: Any) -> Storage | None:
    """On GPUs, processes share out the autotuning. One that compiled alone would wait for ever."""
    processes = len({device.process_index for device in devices})
    if platform in _INDEPENDENT or processes == 1:
        return Storage()
    if processes < distributed.num_processes:
        return None
    with _lock:
        return Storage(_JOINT, _held_by_all(distributed).__contains__)


@cache
def _held_by_all(distributed: Any) -> frozenset[str]:
    """The joint executables from earlier generations, if every process has just the same.

    The first verdict to be stored holds for all, so no timeout can make them differ.
    """
    paths = frozenset(file.path for file in _ask(ListCompiled()) if file.path.startswith(_JOINT))
    digest = hashlib.sha256(repr(sorted(paths)).encode()).hexdigest()
    store, deadline, verdict = distributed.client, time.monotonic() + _AGREEING_SECONDS, "differ"

    def get(key: str) -> str:
        milliseconds = max(1000, int(1000 * (deadline - time.monotonic())))
        return str(store.blocking_key_value_get(key, milliseconds))

    store.key_value_set(f"{_DIGEST}{distributed.process_id}", digest)
    with contextlib.suppress(RuntimeError):
        if paths and distributed.process_id:
            verdict = get(_VERDICT)
        elif paths and all(
            get(f"{_DIGEST}{n}") == digest for n in range(distributed.num_processes)
        ):
            verdict = "same"
    with contextlib.suppress(RuntimeError):  # It has been set.
        store.key_value_set(_VERDICT, verdict)
    return paths if get(_VERDICT) == "same" else frozenset()


def _ask(request: CompileRequest) -> tuple[CompiledFile, ...]:
    with _lock, contextlib.suppress(Unavailable, OSError):
        if isinstance(reply := _agent().ask(request), CompiledFiles):
            return reply.files
    return ()


@cache
def _agent() -> Requests:
    link = AgentLink.find()
    assert link
    return Requests(link)
