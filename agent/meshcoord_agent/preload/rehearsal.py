"""Whether the template should try the script's other imports before the first worker does.

A library may set a variable that a preloaded module has already read. A trial finds that out while
no line of the script has run. It takes as long as those imports, so it needs a reason.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from meshcoord_agent.preload.certain_imports import certain_imports
from meshcoord_agent.preload.find_module import find_module
from meshcoord_agent.preload.scan_imports import Action, Calls, Imports, Uses
from meshcoord_agent.preload.select import Preload
from meshcoord_agent.template.imports.origin import OUR_PACKAGES, package_of
from meshcoord_agent.template.imports.variables import PER_WORKER
from meshcoord_protocol.rules.runtime_detection import FRAMEWORKS

_WRITES_VARIABLE = re.compile(rb"environ\[[^]]*\] *=[^=]|environ\.(setdefault|update)\(|putenv\(")
# They must fit in one message.
_MOST_IMPORTS = 100


@dataclass(frozen=True)
class Rehearsal:
    imports: list[Preload]
    # It may end once these have been imported. With none, it goes through all of `imports`.
    until: list[str]


def plan_rehearsal(actions: Sequence[Action], preloads: Sequence[Preload]) -> Rehearsal | None:
    preloaded = {package_of(preload.module) for preload in preloads}
    required = [preload.module for preload in preloads if not preload.is_implied]
    # Importing a framework imports numpy too.
    awaited = set(required) - ({"numpy"} if FRAMEWORKS.keys() & set(required) else set())
    has_acted, others = False, set[str]()
    last_writer = last_after_action = 0
    for count, action in enumerate(actions, start=1):
        match action:
            case Calls(is_repeatable=False):
                has_acted = True
            case Imports(module, is_certain=True):
                package = package_of(module)
                if package not in {*preloaded, *others, *OUR_PACKAGES}:
                    others.add(package)
                    if _sets_variables(package):
                        last_writer = count
                # Until the script has acted, running its lines a second time is harmless.
                if awaited and others and has_acted:
                    last_after_action = count
                awaited = {name for name in awaited if not f"{module}.".startswith(f"{name}.")}
    if not (end := max(last_writer, last_after_action)):
        return None
    relevant = (action for action in actions[:end] if not isinstance(action, Calls | Uses))
    imports = [preload.unsure_of(PER_WORKER) for preload in certain_imports(relevant)]
    return Rehearsal(imports[:_MOST_IMPORTS], until=[] if last_writer else required)


def _sets_variables(package: str) -> bool:
    """Whether a library sets variables on import, as far as its first file shows."""
    with contextlib.suppress(OSError):
        if (spec := find_module(package)) and spec.origin and spec.origin.endswith(".py"):
            return bool(_WRITES_VARIABLE.search(Path(spec.origin).read_bytes()))
    return False
