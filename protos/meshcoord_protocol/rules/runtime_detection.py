"""Which runtime a program uses, told from the packages that it imports."""

from __future__ import annotations

from collections.abc import Iterable

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Runtime

FRAMEWORKS = {"torch": Runtime.TORCH, "jax": Runtime.JAX, "torch_xla": Runtime.XLA}
# These train a model, so they tell as much as the framework's own name does.
SIGNS = (
    FRAMEWORKS
    | dict.fromkeys(("flax", "optax", "equinox", "haiku"), Runtime.JAX)
    | dict.fromkeys(("accelerate", "deepspeed", "lightning", "pytorch_lightning"), Runtime.TORCH)
)


def runtime_of(packages: Iterable[str], if_ambiguous: str) -> Runtime | None:
    """The runtime that these top-level packages point to, or None if none of them tells.

    With both JAX and torch among them, it raises a UsageError with the message `if_ambiguous`.
    """
    found = {SIGNS[package] for package in packages if package in SIGNS}
    if Runtime.XLA in found:  # It is built on torch, and its kernels are written with JAX.
        return Runtime.XLA
    if len(found) > 1:
        raise UsageError(if_ambiguous)
    return next(iter(found), None)
