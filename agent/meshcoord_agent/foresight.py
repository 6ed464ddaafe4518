"""The parts of its framework that a script will load later, and that the template can load now.

Only parts that are known to be safe: an unknown library may take a seed, a port or a folder when it
is imported, which all workers would then share.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from meshcoord_agent.command import Command
from meshcoord_agent.modules import find_module
from meshcoord_agent.preloading import FRAMEWORKS, Preload, preload_for
from meshcoord_agent.script_reader import Action, Imports, Mentions, read_script
from meshcoord_agent.template.variables import Reads
from meshcoord_protocol.job import Runtime

_SAFE = tuple(
    f"torch.{part}."
    for part in (
        *("_dynamo", "nn", "optim", "profiler", "utils.checkpoint", "utils.data"),
        *(f"distributed.{each}" for each in ("checkpoint", "fsdp", "pipelining", "tensor")),
    )
)
# torch imports its compiler when one of these is first used, and that takes as long as torch does.
_NEED_DYNAMO = ("torch.optim", "torch.compile", "parallel.DistributedDataParallel")
_PREFIXES = ("torch", "torchdynamo", "torchinductor", "triton")
# What `meshcoord.init()` loads, and what a JAX worker does to find its place.
_OURS = ("meshcoord", "meshcoord._session", "meshcoord_protocol.v1.worker_pb2")


def foresee(
    command: Command, runtime: Runtime, environment: Mapping[str, str], planned: Sequence[Preload]
) -> list[Preload]:
    """What to preload after `planned`. It reads the whole project, which may take a while."""
    taken = {preload.module for preload in planned}
    if not taken & FRAMEWORKS.keys():
        return []
    actions = list(read_script(command, environment, {"meshcoord", *taken}, _NEED_DYNAMO))
    wanted: list[str] = []
    if "torch" in taken:
        wanted += _named_parts(actions)
        if any(map(_needs_dynamo, actions)):
            wanted.append("torch._dynamo")
    if runtime is Runtime.JAX or any(_package(action) == "meshcoord" for action in actions):
        wanted += [*_OURS, f"meshcoord._runtimes.{runtime}"]

    modules = dict.fromkeys(module for module in wanted if module not in taken)
    preloads = (
        replace(preload_for(module, [module], actions), is_foreseen=True) for module in modules
    )
    return [preload for preload in preloads if not _is_in_doubt(preload)]


def _is_in_doubt(preload: Preload) -> bool:
    """The template would find out, but only by importing it, and would have to start again."""
    likely = Reads(packages=_PREFIXES if preload.module.startswith("torch.") else (), native=False)
    return bool(likely.first_of(preload.uncertain))


def _named_parts(actions: Sequence[Action]) -> Iterator[str]:
    for action in actions:
        if isinstance(action, Imports) and f"{action.module}.".startswith(_SAFE):
            # In `from a import b`, b may be a module or not.
            names = (action.module, action.module.rpartition(".")[0])
            yield from [name for name in names if find_module(name)][:1]


def _needs_dynamo(action: Action) -> bool:
    if isinstance(action, Imports):
        return any(f".{name}." in f".{action.module}." for name in _NEED_DYNAMO)
    return isinstance(action, Mentions)


def _package(action: Action) -> str:
    return action.module.partition(".")[0] if isinstance(action, Imports) else ""
