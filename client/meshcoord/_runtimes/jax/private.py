"""Everything that we need of JAX and that it doesn't make public."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from meshcoord_hooks.features import Feature

_START_CHECKS = Feature("checking how JAX's backend has started")
_ADDRESS = Feature("giving JAX's CPU collectives this host's address")
_PREEMPTION = Feature("handing SIGTERM to JAX only once the script asks about preemption")


def backend_has_started() -> bool:
    with _START_CHECKS:
        return bool(import_module("jax._src.xla_bridge").backends_are_initialized())
    return False


def key_implementation(dtype: Any) -> str:
    return str(dtype._impl.name)


def weakly_typed(array: Any) -> Any:
    lax = import_module("jax._src.lax.lax")
    return lax._convert_element_type(array, array.dtype, weak_type=True)


def after_backend_starts(callback: Callable[[], None]) -> None:
    """Asking now would start it before the script has finished configuring it."""
    with _START_CHECKS:
        bridge = vars(import_module("jax._src.xla_bridge"))
        start = bridge["backends"]

        def start_and_call(*arguments: object, **options: object) -> Any:
            backends = start(*arguments, **options)
            bridge["backends"] = start
            callback()
            return backends

        bridge["backends"] = start_and_call


def bind_cpu_collectives_to(address: str) -> None:
    """Make JAX's CPU collectives use this address.

    They would bind whatever the hostname resolves to, and they ignore GLOO_SOCKET_IFNAME.
    """
    with _ADDRESS:
        native = import_module("jax._src.xla_bridge")._jax
        make = native.make_gloo_tcp_collectives
        if not isinstance(make, functools.partial) and "hostname" not in make.__doc__:
            raise TypeError("make_gloo_tcp_collectives takes no hostname")
        native.make_gloo_tcp_collectives = functools.partial(make, hostname=address)


def on_first_preemption_check(callback: Callable[[], None]) -> None:
    """If we can't see that check, the callback comes at once, which leaves JAX as it is."""
    with _PREEMPTION:
        state = import_module("jax._src.distributed").global_state
        if manager := state.preemption_sync_manager:
            proxy = _PreemptionManagerProxy(manager, functools.cache(callback))
            state.preemption_sync_manager = proxy
        return
    callback()


class _PreemptionManagerProxy:
    def __init__(self, manager: Any, callback: Callable[[], None]) -> None:
        self._manager = manager
        self._callback = callback

    def reached_sync_point(self, *arguments: object) -> Any:
        self._callback()
        return self._manager.reached_sync_point(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)
