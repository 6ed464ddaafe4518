"""Stops an import that is made ahead just before it would start an accelerator's driver.

Open devices are watched for too, which catches any library, but only once the driver has started.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from meshcoord_agent.template.imports.hidden import HiddenModules, namespace_of

_DRIVERS = (b"/libcuda.so", b"/libamdhip64.so")
_GPU_DRIVER = "the GPU driver"
# Each is a module, its function, and what calling that starts.
_STARTERS = (
    ("jax._src.xla_bridge", "backends", "JAX's backend"),
    ("torch._C", "_cuda_getDeviceCount", _GPU_DRIVER),
    ("torch._C", "_cuda_init", _GPU_DRIVER),
)


@contextlib.contextmanager
def guarding_drivers(hidden: HiddenModules, refuse: Callable[[str], NoReturn]) -> Iterator[None]:
    """`refuse` is told what would have been started."""
    is_guarding = True

    def guard(function: Callable[..., Any], what: str) -> Callable[..., Any]:
        def guarded(*arguments: object) -> Any:
            # A library may have kept this function. With no driver, asking for GPUs does no harm.
            if is_guarding and (what != _GPU_DRIVER or _has_loaded_driver()):
                refuse(what)
            return function(*arguments)

        return guarded

    with contextlib.ExitStack() as stack:
        for module, name, what in _STARTERS:
            namespace = namespace_of(hidden.get(module))
            if function := namespace.get(name):
                namespace[name] = guard(function, what)
                stack.callback(namespace.__setitem__, name, function)
        try:
            yield
        finally:
            is_guarding = False


def _has_loaded_driver() -> bool:
    libraries = Path("/proc/self/maps").read_bytes()
    return any(driver in libraries for driver in _DRIVERS)
