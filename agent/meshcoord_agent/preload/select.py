"""What the template imports for a script, and under which variables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from typing import cast

from meshcoord_agent.preload.command import Command
from meshcoord_agent.preload.find_module import find_module
from meshcoord_agent.preload.scan_env_writes import MaySet, Sets
from meshcoord_agent.preload.scan_imports import Action, AddsPath, Imports, read_script
from meshcoord_agent.template.imports.tracing import ImportRequest
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Runtime

# Each imports the ones before it. They stand apart because scripts set variables in between.
_STACKS = {
    Runtime.TORCH: ("numpy", "torch"),
    Runtime.JAX: ("numpy", "jax"),
    Runtime.XLA: ("numpy", "torch", "torch_xla"),
}


@dataclass(frozen=True)
class Preload:
    module: str
    # What the script will have set by the time that it imports the module. None removes.
    settings: Mapping[str, str | None]
    # Variables that it may have set by then, to values that we can't know.
    uncertain: tuple[str, ...]
    # The user didn't ask for it. It is Python code that we know, whose reads we can all see.
    is_implied: bool = False
    # Earlier preloads that the script will have imported by then.
    after: tuple[str, ...] = ()
    # The entries that it will have put on sys.path, each with its position.
    path: Mapping[str, int] = field(default_factory=dict)
    # The variables that its earlier imports will have set.
    set_by_imports: tuple[str, ...] = ()
    # The script's import that brings it in. It needs one of its own only if that is left out.
    within: str = ""

    def as_request(self) -> ImportRequest:
        """The form in which it is sent to a template or a standby."""
        return cast(ImportRequest, asdict(self))

    def unsure_of(self, variables: Iterable[str]) -> Preload:
        return replace(self, uncertain=tuple(sorted({*self.uncertain, *variables})))


def plan_preloads(
    command: Command, runtime: Runtime, environment: Mapping[str, str], extra: Sequence[str] = ()
) -> list[Preload]:
    for module in extra:
        if not find_module(module.partition(".")[0]):
            raise UsageError(f"--preload {module}: no such module is installed.")
    if command.source is None:
        return []

    stack = _STACKS[runtime]
    actions: list[Action] = []
    unseen = {stack[-1], *extra}
    libraries = {"meshcoord", *stack, *(module.partition(".")[0] for module in extra)}
    for action in read_script(command, environment, libraries):
        actions.append(action)
        if not (unseen := {module for module in unseen if not _imports(action, module)}):
            break
    # Any library may import the framework, so only a script that uses none goes without.
    if not any(isinstance(action, Imports) for action in actions) or not find_module(stack[-1]):
        stack = ()
    wanted = [*filter(find_module, stack), *(each for name in extra for each in _lineage(name))]
    preloads: list[Preload] = []
    for module in dict.fromkeys(wanted):
        importers = stack[stack.index(module) :] if module in stack else [module]
        preloads.append(preload_for(module, importers, actions, preloads))
    return preloads


def preload_for(
    module: str, importers: Sequence[str], actions: Sequence[Action], earlier: Sequence[Preload]
) -> Preload:
    before = list(takewhile(lambda a: not any(_imports(a, m) for m in importers), actions))
    # If the script never imports it by name, any of its libraries may, at any later time.
    foreseen = before
    if len(before) == len(actions):
        foreseen = list(takewhile(lambda action: not isinstance(action, Imports), actions))
    uncertain = {a.name for a in foreseen if isinstance(a, MaySet)}
    uncertain |= {a.name for a in before[len(foreseen) :] if isinstance(a, Sets | MaySet)}
    settings = {a.name: a.value for a in foreseen if isinstance(a, Sets)}
    after = tuple(p.module for p in earlier if any(_imports(a, p.module) for a in foreseen))
    path = {action.entry: 0 for action in foreseen if isinstance(action, AddsPath)}
    return Preload(module, settings, tuple(sorted(uncertain)), after=after, path=path)


def _imports(action: Action, module: str) -> bool:
    return isinstance(action, Imports) and f"{action.module}.".startswith(f"{module}.")


def _lineage(module: str) -> Iterable[str]:
    """A module's packages and then itself, so that importing a package alone doesn't bring it."""
    return (module.partition(".")[0], module)
