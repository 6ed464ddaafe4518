"""The parts of its framework that a script will load later, and that the template can load now.

Only parts that are known to be safe: an unknown library may take a seed, a port or a folder when it
is imported, which all workers would then share.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from meshcoord_agent.preload.find_module import find_module
from meshcoord_agent.preload.scan_imports import Action, Imports, Mentions, is_repeatable
from meshcoord_agent.preload.scan_libraries import requires_torch
from meshcoord_agent.preload.script import NEED_DYNAMO
from meshcoord_agent.preload.select import Preload, preload_for
from meshcoord_agent.template.imports.variables import Reads
from meshcoord_protocol.job import Runtime
from meshcoord_protocol.rules.runtime_detection import FRAMEWORKS

_SAFE = tuple(
    f"torch.{part}."
    for part in (
        *("_dynamo", "nn", "optim", "profiler", "utils.checkpoint", "utils.data"),
        *(f"distributed.{each}" for each in ("checkpoint", "fsdp", "pipelining", "tensor")),
    )
)
_PREFIXES = ("torch", "torchdynamo", "torchinductor", "triton")
# What `meshcoord.init()` loads, and what a JAX worker does to find its place.
_OURS = ("meshcoord", "meshcoord._session", "meshcoord._warm_up")


def implied_preloads(
    actions: Sequence[Action], runtime: Runtime, planned: Sequence[Preload]
) -> list[Preload]:
    """What to preload after `planned`."""
    taken = {preload.module for preload in planned}
    if not taken & FRAMEWORKS.keys():
        return []
    wanted: list[str] = []
    if "torch" in taken:
        wanted += _named_parts(actions)
        if any(map(_needs_dynamo, actions)) or _opens_with_torch_library(actions):
            wanted.append("torch._dynamo")
    if runtime is Runtime.JAX or any(_package(action) == "meshcoord" for action in actions):
        wanted += [*_OURS, f"meshcoord._runtimes.{runtime}.runtime"]

    modules = dict.fromkeys(module for module in wanted if module not in taken)
    preloads = (
        replace(preload_for(module, [module], actions, planned), is_implied=True)
        for module in modules
    )
    return [preload for preload in preloads if not _is_in_doubt(preload)]


def _is_in_doubt(preload: Preload) -> bool:
    """The template would find out, but only by importing it, and would have to start again."""
    likely = Reads(packages=_PREFIXES if preload.module.startswith("torch.") else ())
    return bool(likely.first_of(preload.uncertain))


def _named_parts(actions: Sequence[Action]) -> Iterator[str]:
    for action in actions:
        if isinstance(action, Imports) and f"{action.module}.".startswith(_SAFE):
            # In `from a import b`, b may be a module or not.
            names = (action.module, action.module.rpartition(".")[0])
            yield from [name for name in names if find_module(name)][:1]


def _needs_dynamo(action: Action) -> bool:
    if isinstance(action, Imports):
        return any(f".{name}." in f".{action.module}." for name in NEED_DYNAMO)
    return isinstance(action, Mentions)


def _opens_with_torch_library(actions: Sequence[Action]) -> bool:
    """Whether the script begins by importing a library that is built on torch.

    Such a library makes the optimizer for the script, or loads dynamo anyway.
    """
    opening = takewhile(is_repeatable, actions)
    packages = {_package(a) for a in opening if isinstance(a, Imports) and a.is_certain}
    return any(map(requires_torch, packages - {"torch", "numpy", "meshcoord"}))


def _package(action: Action) -> str:
    return action.module.partition(".")[0] if isinstance(action, Imports) else ""
