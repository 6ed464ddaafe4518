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
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from meshcoord_agent.template import variables

# Of `google`, they load only protobuf. A GOOGLE_ variable is some other library's.
_OURS = ("meshcoord", "meshcoord_protocol", "google")


class _Patch(NamedTuple):
    members: dict[str, Any]
    name: str
    before: object
    after: object


@dataclass(eq=False)
class Preloaded:
    """A preloaded module with the rest of its package, or one other package that it brought in."""

    name: str
    # The module that was asked for.
    wanted: str
    modules: dict[str, ModuleType]
    environment: dict[str, str]
    reads: variables.Reads
    # Everything that it imported, by top-level name.
    packages: set[str]
    # How many modules had been preloaded before it.
    position: int
    needs: list[Preloaded] = field(default_factory=list)
    # What importing it does to the process, held back until it is revealed.
    writes: dict[str, str | None] = field(default_factory=dict)
    filters: list[Any] = field(default_factory=list)
    # Names in other modules that it binds anew, as torch._dynamo does `torch.manual_seed`.
    patches: list[_Patch] = field(default_factory=list)


class Shelf:
    """A finder for `sys.meta_path`."""

    def __init__(self) -> None:
        # Called with a module's name and the reason, if it isn't what the script would have got.
        self.on_mismatch: Callable[[str, str], None] | None = None
        # The modules that the user didn't ask for.
        self.foreseen: set[str] = set()
        self._hidden: list[Preloaded] = []
        self._revealed: list[Preloaded] = []
        self._order: list[str] = []
        self._path = list(sys.path)
        sys.meta_path.insert(0, self)

    def preload(
        self, name: str, settings: Mapping[str, str | None], is_foreseen: bool
    ) -> Preloaded:
        """Import a module under the settings that the script is expected to make, then hide it."""
        original, filters = variables.snapshot(), list(warnings.filters)
        variables.apply(settings)
        environment, known = variables.snapshot(), set(self.modules())
        own = name.partition(".")[0]
        with variables.watching_reads() as read:
            if own != name:
                importlib.import_module(own)
            # tempfile remembers its folder from the first time that it is asked.
            patchable = [
                vars(sys.modules[each]) for each in (own, "tempfile") if each in sys.modules
            ]
            unpatched = [dict(members) for members in patchable]
            importlib.import_module(name)
        new: dict[str, dict[str, ModuleType]] = defaultdict(dict)
        arrivals = [module for module in sys.modules if module not in known]
        for module in arrivals:
            new[module.partition(".")[0]][module] = sys.modules[module]

        libraries = new.keys() - sys.stdlib_module_names - {"__mp_main__"}
        position = len(self._order)
        self._order += (module for module in arrivals if module.partition(".")[0] in libraries)
        by_prefix = libraries - {own, *_OURS} if is_foreseen else libraries
        reads = variables.Reads(set().union(*read.values()), by_prefix, native=not is_foreseen)
        item = Preloaded(
            name, name, new[own], environment, reads, set(new), position, self._revealed
        )
        item.writes = variables.changes(environment, variables.snapshot())
        item.filters = [entry for entry in warnings.filters if entry not in filters]
        item.patches = [
            _Patch(members, key, before, members[key])
            for members, earlier in zip(patchable, unpatched, strict=True)
            for key, before in earlier.items()
            if members.get(key, before) is not before
        ]
        for package in sorted(libraries - {own}):
            modules = new[package]
            if package in modules:
                is_native = not is_foreseen and _is_native(modules.values())
                reads = variables.Reads(read[package], by_prefix & {package}, is_native)
                item.needs.append(
                    Preloaded(package, name, modules, environment, reads, {package}, position)
                )
            elif owner := next((other for other in item.needs if other.name == package), None):
                owner.modules |= modules

        self._revealed = []
        self.foreseen |= {name} if is_foreseen else set()
        for each in (item, *reversed(item.needs)):
            self._hide(each)
        variables.apply(variables.changes(variables.snapshot(), original))
        _set_filters(filters)
        return item

    def modules(self) -> dict[str, ModuleType]:
        """Every module that is loaded, hidden or not."""
        hidden = {name: module for item in self._hidden for name, module in item.modules.items()}
        return {**sys.modules, **hidden}

    def accept_affinity(self) -> None:
        """The launcher has chosen our CPUs, which is no reason to import everything again."""
        ours = variables.snapshot()[variables.AFFINITY]
        for item in self._hidden:
            item.environment[variables.AFFINITY] = ours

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
        due = self._still_hidden(item, [])
        if due and self.on_mismatch and (mismatch := self._mismatch(due)):
            self.on_mismatch(*mismatch)
        for each in due:
            self._show(each)
        # At exit, Python empties modules in the reverse of this order, and finalizers rely on it.
        first = min((each.position for each in due), default=len(self._order))
        for name in self._order[first:]:
            if name in sys.modules:
                sys.modules[name] = sys.modules.pop(name)

    def _still_hidden(self, item: Preloaded, found: list[Preloaded]) -> list[Preloaded]:
        """Each comes after those that it needs."""
        if item in self._hidden and item not in found:
            for needed in item.needs:
                self._still_hidden(needed, found)
            found.append(item)
        return found

    def _show(self, item: Preloaded) -> None:
        with contextlib.suppress(ValueError):  # Another thread got here first.
            self._hidden.remove(item)
        self._revealed.append(item)
        sys.modules.update(item.modules)
        variables.apply(item.writes)
        for members, name, before, after in item.patches:
            if members.get(name) is before:
                members[name] = after
        if item.filters:
            _set_filters([*item.filters, *(f for f in warnings.filters if f not in item.filters)])
        parent, _, child = item.name.rpartition(".")
        if parent in sys.modules and item.name in item.modules:
            vars(sys.modules[parent]).setdefault(child, item.modules[item.name])

    def _hide(self, item: Preloaded) -> None:
        parent, _, child = item.name.rpartition(".")
        if parent in sys.modules and item.name in item.modules:
            members = vars(sys.modules[parent])
            if members.get(child) is item.modules[item.name]:
                del members[child]
        for members, name, before, _ in item.patches:
            members[name] = before
        for name in item.modules:
            sys.modules.pop(name, None)
        self._hidden.append(item)

    def _mismatch(self, items: list[Preloaded]) -> tuple[str, str] | None:
        """The module that was asked for, and why the script's own import would have differed."""
        now, wanted = variables.snapshot(), items[-1]
        for item in items:
            if name := item.reads.first_of(variables.changes(item.environment, now)):
                return item.wanted, f"the script changed {name} before it imported {item.name}"
        if file := self.shadowed({package for item in items for package in item.packages}):
            return wanted.wanted, f"{file} hides a module that {wanted.name} imports"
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


def _is_native(modules: Iterable[ModuleType]) -> bool:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return any(str(file).endswith(".so") for file in files)


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # This also drops the answers that Python has cached.
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
