"""Everything that we need of JAX and that it doesn't make public."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable
from typing import Any

from jax._src import api, distributed, xla_bridge
from jax._src.lax import lax


def backend_has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def key_implementation(dtype: Any) -> str:
    return str(dtype._impl.name)


def weakly_typed(array: Any) -> Any:
    return lax._convert_element_type(array, array.dtype, weak_type=True)


def after_backend_starts(callback: Callable[[], None]) -> None:
    """Asking now would start it before the script has finished configuring it."""
    start = xla_bridge.backends

    def start_and_call() -> Any:
        backends = start()
        vars(xla_bridge)["backends"] = start
        callback()
        return backends

    vars(xla_bridge)["backends"] = start_and_call


def take_exit_handler() -> Callable[[], None]:
    """JAX's own, which waits for every other process. It is now the caller's to run."""
    atexit.unregister(api.clean_up)
    return api.clean_up


def bind_cpu_collectives_to(address: str) -> None:
    """Make JAX's CPU collectives use this address.

    They would bind whatever the hostname resolves to, and they ignore GLOO_SOCKET_IFNAME.
    """
    module = vars(xla_bridge)["_jax"]
    module.make_gloo_tcp_collectives = functools.partial(
        module.make_gloo_tcp_collectives, hostname=address
    )


def on_first_preemption_check(callback: Callable[[], None]) -> None:
    state: Any = distributed.global_state
    if state.preemption_sync_manager:
        state.preemption_sync_manager = _PreemptionManagerProxy(
            state.preemption_sync_manager, functools.cache(callback)
        )


class _PreemptionManagerProxy:
    def __init__(self, manager: Any, callback: Callable[[], None]) -> None:
        self._manager = manager
        self._callback = callback

    def reached_sync_point(self, step: int) -> Any:
        self._callback()
        return self._manager.reached_sync_point(step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)
