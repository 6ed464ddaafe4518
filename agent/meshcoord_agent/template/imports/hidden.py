"""Modules that are loaded but out of sight, until the script imports them itself.

That import is the moment at which plain Python would have loaded them, so it is the moment to
check that they would have come out the same, and to let their effects on the process happen.
"""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from meshcoord_agent.template.imports import state, variables
from meshcoord_agent.template.imports.output import Output
from meshcoord_agent.template.imports.sources import Sources, first_changed
from meshcoord_agent.template.imports.variables import Settings

UNBOUND = object()


class Binding(NamedTuple):
    """A name that an import bound in an older module, as `import a.b` binds `b` in `a`."""

    namespace: dict[str, Any]
    name: str
    before: object
    after: object


class Need(NamedTuple):
    item: Preloaded
    # What the importer had set by the time that it imported this.
    settings: Settings


@dataclass(eq=False)
class Preloaded:
    """The modules that one import loaded, what they depend on, and what loading them did."""

    name: str
    # The module that was asked for. It differs from `name` for a package that came with it.
    wanted: str
    # The user didn't ask for it with --preload.
    is_optional: bool
    modules: dict[str, ModuleType]
    needs: list[Need]

    environment: dict[str, str]
    reads: variables.Reads
    sources: Sources
    state_before: dict[str, object] = field(default_factory=dict)

    writes: dict[str, str | None] = field(default_factory=dict)
    filters: list[Any] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    state_after: dict[str, object] = field(default_factory=dict)
    output: Output | None = None

    def with_needs(self) -> set[Preloaded]:
        found, due = set(), [self]
        while due:
            if (item := due.pop()) not in found:
                found.add(item)
                due += (need.item for need in item.needs)
        return found


class Mismatch(NamedTuple):
    """A preloaded module is not what an import would give now."""

    item: Preloaded
    reason: str
    # Those of the changed variables that libraries set as they were imported.
    set_by_imports: Settings | None = None


class HiddenModules:
    """A finder for `sys.meta_path`."""

    def __init__(self) -> None:
        self.on_mismatch: Callable[[Mismatch], None] | None = None
        self.on_reveal: list[Callable[[Preloaded], None]] = []
        self.writes = variables.watch_writes()
        # In the order of their imports.
        self.items: list[Preloaded] = []
        self._visible: dict[Preloaded, None] = {}
        self._hidden: dict[str, Preloaded] = {}
        # Every module of every item, in the order in which they were loaded.
        self._order: list[str] = []
        self._positions: dict[Preloaded, int] = {}
        # The entries of sys.path that are known to hide nothing. None until the script starts.
        self._harmless_path: list[str] | None = None
        sys.meta_path.insert(0, self)

    def add(self, items: list[Preloaded], order: list[str]) -> None:
        """Take modules that have just been imported. They stay in sight until `hide`."""
        self.items += items
        self._visible |= dict.fromkeys(items)
        self._positions |= dict.fromkeys(items, len(self._order))
        self._order += order

    def hide(self) -> None:
        """Hide every item, and undo its effects. The environment is the caller's to restore."""
        for item in reversed(self._visible):
            state.apply({name: item.state_before[name] for name in item.state_after}, self.get)
            for namespace, name, before, after in reversed(item.bindings):
                _rebind(namespace, name, after, before)
            _set_filters([entry for entry in warnings.filters if entry not in item.filters])
            for name in item.modules:
                self._hidden[name] = item
                sys.modules.pop(name, None)
        self._visible.clear()
        # A library's own finder might otherwise load one of them a second time.
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def get(self, name: str) -> ModuleType | None:
        """A module that is loaded, hidden or not."""
        item = self._hidden.get(name)
        return item.modules[name] if item else sys.modules.get(name)

    def loaded(self) -> dict[str, ModuleType]:
        return sys.modules | {name: item.modules[name] for name, item in self._hidden.items()}

    def accept_affinity(self) -> None:
        """The launcher has chosen our CPUs, which is no reason to import everything again."""
        ours = variables.snapshot()[variables.AFFINITY]
        for item in self.items:
            item.environment[variables.AFFINITY] = ours

    def start_script(self) -> None:
        """Check sys.path now, before any line has run. From here on, imports are the script's."""
        for item in self.items:
            self._report(self._shadowed(item))
        self._harmless_path = list(sys.path)

    def check_hidden(self) -> None:
        """Report the mismatches that there would be if all the rest were imported now."""
        for item in self.items:
            if item not in self._visible:
                self._report(self._mismatch(item, {}))

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        item = self._hidden.get(name)
        if not item or not (spec := namespace_of(item.modules[name]).get("__spec__")):
            return None
        stand_in: ModuleSpec = copy.copy(spec)
        stand_in.name = name  # It may be an alias of another module.
        stand_in.loader = _RevealingLoader(spec.loader, self, item)  # type: ignore[assignment]
        return stand_in

    def reveal(self, item: Preloaded) -> None:
        shown = list(self._show_with_needs(item, {}))
        # At exit, Python empties modules in the reverse of this order, and finalizers rely on it.
        first = min((self._positions[each] for each in shown), default=len(self._order))
        for name in self._order[first:]:
            if name in sys.modules:
                sys.modules[name] = sys.modules.pop(name)
        for observer in self.on_reveal:
            observer(item)

    def _show_with_needs(self, item: Preloaded, settings: Settings) -> Iterator[Preloaded]:
        if item in self._visible:
            return
        for need in item.needs:
            yield from self._show_with_needs(need.item, {**settings, **need.settings})
        if self.on_mismatch:
            self._report(self._mismatch(item, settings))
        self._show(item)
        yield item

    def _show(self, item: Preloaded) -> None:
        sys.modules.update(item.modules)
        if item in self._visible:  # Another thread got here first.
            return
        self._visible[item] = None
        for name in item.modules:
            self._hidden.pop(name, None)
        variables.apply(item.writes)
        for namespace, name, before, after in item.bindings:
            _rebind(namespace, name, before, after)
        state.apply(item.state_after, self.get)
        if item.filters:
            _set_filters([*item.filters, *(f for f in warnings.filters if f not in item.filters)])
        if item.output and self._harmless_path is not None:
            item.output.release()

    def _report(self, mismatch: Mismatch | None) -> None:
        if mismatch and self.on_mismatch:
            self.on_mismatch(mismatch)

    def _mismatch(self, item: Preloaded, settings: Settings) -> Mismatch | None:
        now = {**variables.snapshot(), **settings}
        changed = item.reads.among(variables.changes(item.environment, now))
        if changed:
            # What it imports did the same to the environment when it was preloaded.
            usual = {write for each in item.with_needs() - {item} for write in each.writes.items()}
            changed = [name for name in changed if (name, now.get(name)) not in usual]
        if changed:
            writes = {name: write for name in changed if (write := self._last_write(name, now))}
            author = writes[changed[0]].author if changed[0] in writes else "__main__"
            who = "the script" if author == "__main__" else author
            return Mismatch(
                item,
                f"{who} changed {changed[0]} before {item.name} was imported",
                {name: now.get(name) for name, write in writes.items() if write.is_part_of_import},
            )
        for name, value in item.state_before.items():
            if state.read(name, self.get) != value:
                return Mismatch(item, f"{name} was changed before {item.name} was imported")
        packages = (name for name in item.sources.origins if name in item.modules)
        if stub := min(filter(self._has_stand_in, packages), default=None):
            return Mismatch(item, f"{stub} was put in sys.modules before {item.name} was imported")
        if file := first_changed(item.sources.data):
            return Mismatch(item, f"{file} was changed before {item.name} was imported")
        return self._shadowed(item)

    def _has_stand_in(self, name: str) -> bool:
        """Whether the script has put a module of its own in a hidden one's place."""
        module, hidden = sys.modules.get(name), self.get(name)
        if name not in sys.modules or module is hidden:
            return False
        if isinstance(namespace_of(module).get("__loader__"), _RevealingLoader):
            return False
        # Libraries add aliases, and Cython its own modules, with no import.
        return getattr(namespace_of(hidden).get("__spec__"), "name", None) == name

    def _last_write(self, name: str, now: Settings) -> variables.Write | None:
        if (write := self.writes.get(name)) and write.value == now.get(name):
            return write
        for item in reversed(list(self._visible)):
            if name in item.writes:
                return variables.Write(item.writes[name], item.name, is_part_of_import=True)
        return None

    def _shadowed(self, item: Preloaded) -> Mismatch | None:
        known = [*item.sources.path, *(self._harmless_path or ())]
        added = [entry for entry in sys.path if isinstance(entry, str) and entry not in known]
        if file := item.sources.shadow(added, sys.path):
            return Mismatch(item, f"{file} hides a module that {item.name} imports")
        return None


class _RevealingLoader:
    """A loader that reveals instead of loading. Merely finding a module must change nothing."""

    def __init__(self, real_loader: object, hidden: HiddenModules, item: Preloaded) -> None:
        self._real_loader = real_loader
        self._hidden = hidden
        self._item = item

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        # `import` returns what it finds in sys.modules afterwards: the real module.
        self._hidden.reveal(self._item)
        vars(stand_in).update(namespace_of(self._item.modules[stand_in.__name__]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real_loader, name)


def namespace_of(module: object) -> dict[str, Any]:
    """A module's attributes, read without making a lazy module load.

    sys.modules can hold any kind of object.
    """
    try:
        found = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def _rebind(namespace: dict[str, Any], name: str, old: object, new: object) -> None:
    if namespace.get(name, UNBOUND) is not old:
        return
    if new is UNBOUND:
        del namespace[name]
    else:
        namespace[name] = new


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # This also drops the answers that Python has cached.
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
