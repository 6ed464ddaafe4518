"""Which runtime a script uses, as far as its imports show."""

from __future__ import annotations

from meshcoord_agent.preload.command import Command
from meshcoord_agent.preload.find_module import find_module
from meshcoord_agent.preload.scan_imports import Imports, read_script
from meshcoord_agent.preload.select import FRAMEWORKS
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Runtime

_SIGNS = FRAMEWORKS | dict.fromkeys(("flax", "optax", "equinox", "haiku"), Runtime.JAX)


def detect_runtime(command: Command) -> Runtime | None:
    """From what the script imports. None if that doesn't tell."""
    if command.source is None:
        return None
    installed = {runtime for module, runtime in FRAMEWORKS.items() if find_module(module)}
    found: set[Runtime] = set()
    for action in read_script(command, {}, _SIGNS):
        if isinstance(action, Imports) and (runtime := _SIGNS.get(action.module.partition(".")[0])):
            found.add(runtime)
            if found >= installed:
                break
    found = (found & installed) or found  # The rest are behind a `try`, or never reached.
    if Runtime.JAX in found and len(found) > 1:
        raise UsageError(
            f"{command.name} imports both jax and torch, so we can't tell which runs the job.\n"
            "Give --runtime jax, torch or xla."
        )
    return Runtime.XLA if Runtime.XLA in found else next(iter(found), None)
