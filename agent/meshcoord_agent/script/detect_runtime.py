"""Which runtime a script uses, as far as the imports in its source show."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from meshcoord_agent.script.command import Command
from meshcoord_agent.script.find_module import find_module
from meshcoord_agent.script.installed import package_of
from meshcoord_agent.script.scan_imports import Depth, Imports, Sets, read_script
from meshcoord_agent.script.scan_libraries import packages_reached, requires_torch
from meshcoord_protocol.job import Runtime
from meshcoord_protocol.rules.runtime_detection import FRAMEWORKS, SIGNS, runtime_of

_KERAS = {"keras", "keras_cv", "keras_hub", "keras_nlp"}
_LIBRARIES = {*SIGNS, *_KERAS}


def detect_runtime(command: Command, warn: Callable[[str], None] | None = None) -> Runtime | None:
    """The script's runtime, or None if its imports don't tell.

    Those at the top level tell first, then what their libraries import, then those in functions.
    A script with both torch and JAX is refused, unless there is a way to `warn` of a guess.
    """
    if command.source is None:
        return None
    installed = {runtime for module, runtime in FRAMEWORKS.items() if find_module(module)}

    def imports(depth: Depth) -> Iterator[str]:
        """They end once every framework that is installed has been seen."""
        unseen = set(installed)
        for action in read_script(command, _LIBRARIES, depth):
            if isinstance(action, Imports):
                yield action.module
                if (runtime := SIGNS.get(package_of(action.module))) and unseen <= {runtime}:
                    return
                unseen -= {runtime}

    def usable(packages: set[str]) -> set[str]:
        """The import of a framework that isn't installed is behind a `try`, or never reached."""
        return {package for package in packages if SIGNS.get(package) in installed}

    def packages_at(depth: Depth) -> set[str]:
        return set(map(package_of, imports(depth)))

    modules = list(imports(Depth.TOP_LEVEL))
    packages = set(map(package_of, modules))
    if not _KERAS.isdisjoint(packages) and (runtime := _keras_backend(command)) in installed:
        return runtime  # Such a script may well use the other framework for its data.
    if any(re.fullmatch(r"transformers\.\w*Trainer", module) for module in modules):
        packages.add("torch")  # The rest of that library is used with JAX too.
    signs = (
        usable(packages)
        or usable(_through_libraries(modules, installed))
        or usable(packages_at(Depth.CALLED_FUNCTIONS))
        # Such a library imports torch only when one of its classes is used.
        or usable({"torch"} if any(map(requires_torch, packages)) else set())
        or usable(everywhere := packages_at(Depth.ALL_FUNCTIONS))
        or everywhere & SIGNS.keys()
    )
    if Runtime.XLA in installed:
        # A script that can do without a TPU imports this only where it needs it.
        signs |= packages_at(Depth.CALLED_FUNCTIONS) & {"torch_xla"}

    both = f"{command.name} imports both jax and torch"
    runtimes = {SIGNS[sign] for sign in signs}
    if warn and runtimes == {Runtime.JAX, Runtime.TORCH} and "meshcoord" not in packages:
        warn(f"warning: {both}. We take torch, as torchrun would. For JAX, give --runtime jax.")
        return Runtime.TORCH
    return runtime_of(
        signs, f"{both}, so we can't tell which runs the job.\nGive --runtime jax, torch or xla."
    )


def _keras_backend(command: Command) -> Runtime | None:
    """From the script, the variable or Keras's own file, in the order in which Keras sees them."""
    name = os.environ.get("KERAS_BACKEND", "")
    for action in read_script(command, _LIBRARIES, Depth.TOP_LEVEL):
        match action:
            case Sets("KERAS_BACKEND", value):
                name = value or name
            case Imports(module) if package_of(module) in _KERAS:
                break
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        home = Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser()
        name = name or str(json.loads((home / "keras.json").read_bytes())["backend"])
    return FRAMEWORKS.get(name)


def _through_libraries(modules: list[str], installed: set[Runtime]) -> set[str]:
    """Where they reach both torch and JAX, torch counts."""
    reached = packages_reached(modules, SIGNS) if installed - {Runtime.TORCH} else set()
    return {sign for sign in reached if SIGNS[sign] is not Runtime.JAX} or reached
