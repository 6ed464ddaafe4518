"""The imports that a script is sure to make, as far as its source shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from meshcoord_agent.preload.scan_env_writes import MaySet, Sets
from meshcoord_agent.preload.scan_imports import Action, AddsPath, Calls, Imports, Uses
from meshcoord_agent.preload.select import Preload
from meshcoord_agent.template.imports import state


def certain_imports(actions: Iterable[Action]) -> list[Preload]:
    """The imports that the script is sure to make, and the names that it uses in those packages."""
    plan: dict[str, Preload] = {}
    settings: dict[str, str | None] = {}
    uncertain: set[str] = set()
    path: dict[str, int] = {}
    for action in actions:
        match action:
            case Sets(name, value):
                settings[name] = value
            case MaySet(name):
                uncertain.add(name)
            case AddsPath(entry):
                path[entry] = 0
            case Calls(is_repeatable=False):
                uncertain.update(n for n, each in state.SETTINGS.items() if not each.is_pervasive)
            case Imports(module, is_certain=True) | Uses(module):
                if isinstance(action, Imports) or module.partition(".")[0] in plan:
                    for name in with_parents(module):
                        preload = Preload(name, dict(settings), tuple(uncertain), path=dict(path))
                        plan.setdefault(name, preload)
    return list(plan.values())


def with_parents(module: str) -> Iterator[str]:
    parts = module.split(".")
    return (".".join(parts[:end]) for end in range(1, len(parts) + 1))
