"""What the template should import for a script, and under which variables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from meshcoord_agent.command import Command
from meshcoord_agent.modules import find_module
from meshcoord_agent.script_reader import Action, Imports, read_script
from meshcoord_agent.script_writes import MaySet, Sets
from meshcoord_protocol.errors import UsageError

FRAMEWORK = "torch"
# numpy stands apart, because scripts import it and then set variables for torch.
_STACK = ("numpy", FRAMEWORK)


@dataclass(frozen=True)
class Preload:
    module: str
    # What the script will have set by the time that it imports the module. None removes.
    settings: Mapping[str, str | None]
    # Variables that it may have set by then, to values that we can't know.
    uncertain: tuple[str, ...]


def plan_preloads(
    command: Command, environment: Mapping[str, str], extra: Sequence[str] = ()
) -> list[Preload]:
    for module in extra:
        if not find_module(module.partition(".")[0]):
            raise UsageError(f"--preload {module}: no such module is installed.")
    if command.source is None:
        return []

    actions: list[Action] = []
    unseen = {FRAMEWORK, *extra}
    libraries = {"meshcoord", *_STACK, *(module.partition(".")[0] for module in extra)}
    for action in read_script(command, environment, libraries):
        actions.append(action)
        if not (unseen := {module for module in unseen if not _imports(action, module)}):
            break
    # Any library may import the framework, so only a script that uses none goes without.
    uses_libraries = any(isinstance(action, Imports) for action in actions)
    framework = _STACK if uses_libraries and find_module(FRAMEWORK) else ()
    wanted = [*filter(find_module, framework), *(p for name in extra for p in _lineage(name))]
    return [_preload(module, actions) for module in dict.fromkeys(wanted)]


def _preload(module: str, actions: Sequence[Action]) -> Preload:
    importers = _STACK if module == "numpy" else (module,)
    before = list(takewhile(lambda a: not any(_imports(a, m) for m in importers), actions))
    # If the script never imports it by name, any of its libraries may, at any later time.
    foreseen = before
    if len(before) == len(actions):
        foreseen = list(takewhile(lambda action: not isinstance(action, Imports), actions))
    uncertain = {a.name for a in foreseen if isinstance(a, MaySet)}
    uncertain |= {a.name for a in before[len(foreseen) :] if not isinstance(a, Imports)}
    settings = {a.name: a.value for a in foreseen if isinstance(a, Sets)}
    return Preload(module, settings, tuple(sorted(uncertain)))


def _imports(action: Action, module: str) -> bool:
    return isinstance(action, Imports) and f"{action.module}.".startswith(f"{module}.")


def _lineage(module: str) -> Iterable[str]:
    """A submodule comes after its package, so that importing the package alone doesn't bring it."""
    return (module.partition(".")[0], module)
