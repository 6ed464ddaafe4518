"""Watching one import, to learn what it loads, what it depends on and what it does."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, TypedDict

from meshcoord_agent.template.imports import origin, sources, variables
from meshcoord_agent.template.imports.hidden import (
    UNBOUND,
    Binding,
    HiddenModules,
    Need,
    Preloaded,
    namespace_of,
)
from meshcoord_agent.template.imports.origin import package_of
from meshcoord_agent.template.imports.output import Output


class ImportRequest(TypedDict):
    """The agent's `Preload`, which documents the fields."""

    module: str
    settings: dict[str, str | None]
    uncertain: list[str]
    is_implied: bool
    after: list[str]
    path: dict[str, int]
    set_by_imports: list[str]


class Trace:
    """Run the import inside `watching`, and then ask for its `item`."""

    def __init__(
        self,
        name: str,
        hidden: HiddenModules,
        output: Output,
        on_read: Callable[[str], None] = lambda name: None,
    ) -> None:
        # What it loaded, in order. The standard library stays in sight, so it is left out.
        self.modules: dict[str, ModuleType] = {}
        # For each package, the variables that were read while its code was on the stack.
        self.read_by: dict[str, set[str]] = defaultdict(set)
        # Packages that looked through all the variables.
        self.scanners: set[str] = set()
        self._name = name
        self._hidden = hidden
        self._output = output
        self._on_read = on_read
        self._needs: list[Need] = []
        self._looked_for: set[str] = set()
        self._environment = variables.snapshot()
        self._sources = sources.Sources()
        self._filters = list(warnings.filters)
        self._older = {name: namespace_of(each) for name, each in hidden.loaded().items()}
        self._sizes = {name: len(namespace) for name, namespace in self._older.items()}
        # torch._dynamo binds torch.manual_seed anew, and tempfile remembers its first folder.
        self._copies = {n: dict(self._older.get(n, ())) for n in (package_of(name), "tempfile")}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._hidden.writes.clear()
        self._hidden.on_reveal.append(self._note_need)
        sys.meta_path.insert(0, self)
        try:
            with variables.watching_reads(self._note_read), self._output.watching():
                yield
        finally:
            sys.meta_path.remove(self)
            self._hidden.on_reveal.remove(self._note_need)
        self.modules = {
            name: module
            for name, module in list(sys.modules.items())
            if name not in self._older and not self._stays_in_sight(package_of(name))
        }

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if path is None:
            self._looked_for.add(name)

    def writes(self) -> dict[str, str | None]:
        now = variables.snapshot() if self._hidden.writes else {}
        return {name: now.get(name) for name in self._hidden.writes}

    def item(self, reads: variables.Reads, is_optional: bool) -> Preloaded:
        files = map(sources.file_of, map(namespace_of, self.modules.values()))
        self._sources.code = sources.stamps(filter(None, files))
        self._sources.origins = origins(self._looked_for, self._hidden)
        return Preloaded(
            name=self._name,
            wanted=self._name,
            is_optional=is_optional,
            modules=dict(self.modules),
            needs=list(self._needs),
            environment=self._environment,
            reads=reads,
            sources=self._sources,
            writes=self.writes(),
            filters=[entry for entry in warnings.filters if entry not in self._filters],
            bindings=[*self._new_names(), *self._rebound_names()],
            output=self._output,
        )

    def read_by_anyone(self) -> set[str]:
        return set().union(*self.read_by.values())

    def native_packages(self) -> set[str]:
        files = {name: namespace_of(each).get("__file__") for name, each in self.modules.items()}
        return {package_of(name) for name, file in files.items() if str(file).endswith(".so")}

    def _note_need(self, item: Preloaded) -> None:
        self._needs.append(Need(item, self.writes()))

    def _note_read(self, name: str | None, frame: FrameType) -> None:
        packages = [package_of(origin.module_of(each)) for each in origin.stack(frame)]
        if name is None:
            self.scanners.update(packages)
            return
        if variables.is_read_in_vain(name, frame):
            return
        self._on_read(name)
        for package in packages:
            self.read_by[package].add(name)

    def _stays_in_sight(self, package: str) -> bool:
        is_standard = package in sys.stdlib_module_names or package == "__mp_main__"
        return is_standard and package != package_of(self._name)

    def _new_names(self) -> Iterator[Binding]:
        """Through these, the script would reach a hidden module without importing it."""
        for parent, namespace in self._older.items():
            if len(namespace) <= self._sizes[parent] or self._stays_in_sight(package_of(parent)):
                continue
            # A lazy package keeps what it has been asked for, and can fetch it again.
            is_lazy = "__getattr__" in namespace or hasattr(
                type(self._hidden.get(parent)), "__getattr__"
            )
            for name, value in itertools.islice(list(namespace.items()), self._sizes[parent], None):
                if is_lazy or f"{parent}.{name}" in self.modules:
                    yield Binding(namespace, name, UNBOUND, value)

    def _rebound_names(self) -> Iterator[Binding]:
        for module, earlier in self._copies.items():
            for name, before in earlier.items():
                if (after := self._older[module].get(name, before)) is not before:
                    yield Binding(self._older[module], name, before, after)


def origins(packages: Iterable[str], hidden: HiddenModules) -> dict[str, str | None]:
    """Where each was found. No file can take the place of a module that is built in."""
    found: dict[str, Any] = {}
    for name in packages:
        spec = namespace_of(hidden.get(name)).get("__spec__")
        found[name] = spec.origin if spec else sources.locate(name, sys.path)
    return {name: at for name, at in found.items() if at is None or os.sep in at}
