"""`jax.distributed`, started from this worker's assignment."""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from meshcoord._agent_link import AgentLink
from meshcoord._identity import WorkerIdentity, find_identity
from meshcoord._runtimes.jax import private
from meshcoord_protocol.address import Address, is_loopback
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.rules.compatibility import pod_is_larger

_initialize: Callable[..., None] = inspect.unwrap(jax.distributed.initialize)
_libc = ctypes.CDLL(None)
_SIGACTION_BYTES = 256


def initialize(*arguments: Any, **options: Any) -> None:
    """What our hooks make of an unmodified script's call, under an agent."""
    given = inspect.signature(_initialize).bind(*arguments, **options).arguments
    start(find_identity(AgentLink.find(), is_init=False), given)


def start(identity: WorkerIdentity, given: dict[str, Any]) -> None:
    """Call `initialize`, with whatever arguments the script didn't give."""
    arguments = _arguments(identity) | {name: v for name, v in given.items() if v is not None}
    if identity.assignment and not private.backend_has_started():
        _configure_devices(identity)
        private.bind_cpu_collectives_to(identity.assignment.address)
    if identity.rendezvous and arguments["coordinator_address"] == str(identity.rendezvous):
        _bypass_proxy(identity.rendezvous.host)
        if arguments["process_id"]:
            _await_service(identity.rendezvous, arguments.get("initialization_timeout", 300))
    else:
        arguments["coordinator_bind_address"] = given.get("coordinator_bind_address")
    with _sigterm_unswallowed():
        _initialize(**arguments)
    if identity.spec and identity.spec.device == "tpu":
        private.after_backend_starts(lambda: _check_spans_slice(arguments["num_processes"]))


def _check_spans_slice(workers: int) -> None:
    """libtpu finds a pod by itself. Barriers through a service of one host would not span it."""
    if (processes := jax.process_count()) > workers:
        raise UsageError(pod_is_larger(processes, workers))


def _arguments(identity: WorkerIdentity) -> dict[str, Any]:
    address = identity.rendezvous
    is_local = address and is_loopback(address.host)
    on_gpus = identity.spec and identity.spec.device == "cuda"
    devices = list(identity.local_devices or ()) if on_gpus else None
    if (
        (on_gpus or not identity.spec)
        and identity.mode == "per-device"
        and identity.local_rank is not None
    ):
        # The launcher may have left each process with a single GPU of its own.
        devices = [identity.local_rank if "," in os.environ.get("CUDA_VISIBLE_DEVICES", ",") else 0]
    return {
        "coordinator_address": address and str(address),
        "coordinator_bind_address": str(address) if is_local else None,
        "num_processes": identity.world_size,
        "process_id": identity.rank,
        "local_device_ids": devices,
        # With no address, JAX can work one out from Slurm or Open MPI.
        "cluster_detection_method": "deactivate" if address else None,
    }


def _configure_devices(identity: WorkerIdentity) -> None:
    if identity.spec and identity.spec.device == "cpu":
        # The user may have named a platform that we have no inventory of.
        if "cpu" in (jax.config.values["jax_platforms"] or "cpu").split(","):
            jax.config.update("jax_platforms", "cpu")
        is_set = "force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
        if not is_set and jax.config.values["jax_num_cpu_devices"] < 0:
            jax.config.update("jax_num_cpu_devices", len(identity.positions))


def _bypass_proxy(host: str) -> None:
    """gRPC sends even 127.0.0.1 to `http_proxy`, and then hangs."""
    if not {"http_proxy", "https_proxy", "grpc_proxy"} & set(os.environ):
        return
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, (exempt, host)))  # noqa: SIM112


def _await_service(address: Address, timeout: float) -> None:
    """Wait until rank 0 listens. If JAX tried sooner, it would back off for a second or more."""
    started = time.monotonic()
    while (waited := time.monotonic() - started) < timeout:
        with (
            contextlib.suppress(OSError),
            socket.create_connection((address.host, address.port), 5),
        ):
            return
        time.sleep(min(0.005 + waited / 10, 1.0))


@contextlib.contextmanager
def _sigterm_unswallowed() -> Iterator[None]:
    """JAX takes SIGTERM as notice of preemption. That is only useful to a script that asks about
    it, so until the script first does, the signal keeps its usual meaning."""
    usual, scripts = _sigterm_action(), signal.getsignal(signal.SIGTERM)
    yield
    jaxs = _sigterm_action(replacement=usual)

    def hand_to_jax() -> None:
        if signal.getsignal(signal.SIGTERM) is scripts:
            _sigterm_action(replacement=jaxs)

    private.on_first_preemption_check(hand_to_jax)


def _sigterm_action(replacement: object = None) -> object:
    """The `signal` module can't save a handler that was installed from C++."""
    current = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _libc.sigaction(int(signal.SIGTERM), replacement, current)
    return current
