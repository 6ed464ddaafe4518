"""Modules that are loaded but out of sight, until the script imports them itself.

That import is the moment at which plain Python would have loaded them, so it is the moment to
check that they would have come out the same.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from meshcoord_agent.template import variables


class Preloaded:
    """One module, the modules of its package that came with it, and what they depended on."""

    def __init__(
        self, name: str, environment: dict[str, str], read: set[str], new: Iterable[str]
    ) -> None:
        package = name.partition(".")[0]
        self.name = name
        self.environment = environment
        self.writes = variables.changes(environment, os.environ)
        self.packages = {module.partition(".")[0] for module in new}
        self.reads = variables.Reads(read, self.packages - sys.stdlib_module_names)
        self.modules = {m: sys.modules[m] for m in new if m.partition(".")[0] == package}
        self.needs: list[Preloaded] = []


class Shelf:
    """A finder for `sys.meta_path`."""

    def __init__(self) -> None:
        # Called with a module's name and the reason, if it isn't what the script would have got.
        self.on_mismatch: Callable[[str, str], None] | None = None
        self._hidden: list[Preloaded] = []
        self._revealed: list[Preloaded] = []
        self._path = list(sys.path)
        sys.meta_path.insert(0, self)

    def preload(self, name: str, settings: Mapping[str, str | None]) -> Preloaded:
        """Import a module under the settings that the script is expected to make, then hide it."""
        original = dict(os.environ)
        variables.apply(settings)
        environment = dict(os.environ)
        known = {*sys.modules, *(module for other in self._hidden for module in other.modules)}
        with variables.watching_reads() as read:
            importlib.import_module(name)
        preloaded = Preloaded(name, environment, read, sys.modules.keys() - known)
        preloaded.needs, self._revealed = self._revealed, []
        for item in (preloaded, *reversed(preloaded.needs)):
            self._hide(item)
        variables.apply(variables.changes(os.environ, original))
        return preloaded

    def modules(self) -> dict[str, ModuleType]:
        """Every module that is loaded, hidden or not."""
        hidden = {name: module for item in self._hidden for name, module in item.modules.items()}
        return {**sys.modules, **hidden}

    def shadowed(self, packages: set[str]) -> str | None:
        """A file that would now be imported in place of one of these loaded packages."""
        ours = [index for index, entry in enumerate(sys.path) if entry in self._path]
        for entry in sys.path[: max(ours, default=None)]:
            if entry in self._path:
                continue
            with contextlib.suppress(OSError):
                stems = {name.partition(".")[0] for name in os.listdir(entry or ".")}
                for name in sorted(stems & packages):
                    if (spec := PathFinder.find_spec(name, [entry])) and spec.origin:
                        return spec.origin
        return None

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        for item in self._hidden:
            if spec := getattr(item.modules.get(name), "__spec__", None):
                stand_in: ModuleSpec = copy.copy(spec)
                stand_in.loader = _Revealer(spec.loader, self, item)  # type: ignore[assignment]
                return stand_in
        return None

    def reveal(self, item: Preloaded) -> None:
        if item not in self._hidden:
            return
        if self.on_mismatch and (reason := self._mismatch(item)):
            self.on_mismatch(item.name, reason)
        for needed in item.needs:
            self.reveal(needed)
        with contextlib.suppress(ValueError):  # Another thread got here first.
            self._hidden.remove(item)
        self._revealed.append(item)
        sys.modules.update(item.modules)
        variables.apply(item.writes)
        parent, _, child = item.name.rpartition(".")
        if parent in sys.modules and item.name in item.modules:
            vars(sys.modules[parent]).setdefault(child, item.modules[item.name])

    def _hide(self, item: Preloaded) -> None:
        parent, _, child = item.name.rpartition(".")
        if parent in sys.modules and item.name in item.modules:
            members = vars(sys.modules[parent])
            if members.get(child) is item.modules[item.name]:
                del members[child]
        for name in item.modules:
            sys.modules.pop(name, None)
        self._hidden.append(item)

    def _mismatch(self, item: Preloaded) -> str | None:
        if name := item.reads.first_of(variables.changes(item.environment, os.environ)):
            return f"the script changed {name} before it imported {item.name}"
        if file := self.shadowed(item.packages):
            return f"{file} hides a module that {item.name} imports"
        return None


class _Revealer:
    """A loader that reveals instead of loading. Merely finding a module must change nothing."""

    def __init__(self, real_loader: object, shelf: Shelf, item: Preloaded) -> None:
        self._real_loader = real_loader
        self._shelf = shelf
        self._item = item

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        # `import` returns what it finds in sys.modules afterwards: the real module.
        self._shelf.reveal(self._item)
        vars(stand_in).update(vars(self._item.modules[stand_in.__name__]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real_loader, name)
