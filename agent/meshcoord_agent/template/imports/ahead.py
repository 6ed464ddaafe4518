"""A standby's imports: the script's own, in the script's order, in a process that won't fork."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import NoReturn

from meshcoord_agent.template.imports import state, variables
from meshcoord_agent.template.imports.audit import Audit
from meshcoord_agent.template.imports.driver_guard import guarding_drivers
from meshcoord_agent.template.imports.hidden import HiddenModules, Need, Preloaded, namespace_of
from meshcoord_agent.template.imports.leftovers import leftover_of
from meshcoord_agent.template.imports.origin import is_library, package_of
from meshcoord_agent.template.imports.output import Output
from meshcoord_agent.template.imports.sources import stamp
from meshcoord_agent.template.imports.tracing import ImportRequest, Trace


class ImportsAhead:
    def __init__(
        self, hidden: HiddenModules, refuse: Callable[[str], NoReturn], job_began: float = math.inf
    ) -> None:
        """`refuse` ends this process, which can't undo half an import. It gets the reason.

        `job_began` is when the workers that are running started, by the wall clock.
        """
        self._job_began = job_began
        self.items: list[Preloaded] = []
        self._hidden = hidden
        self._refuse = refuse
        self._audit = Audit(refuse)
        self.temporary_files = self._audit.temporary_files
        self._original = variables.snapshot()
        self._settings: variables.Settings = {}
        self._added_path: list[str] = []
        # For each package, the imports that have loaded or revealed some of it.
        self._providers: dict[str, list[Preloaded]] = defaultdict(list)

    def load(self, request: ImportRequest) -> Preloaded | None:
        """Make one import, and return its record, or None if it did nothing."""
        name, uncertain = request["module"], set(request["uncertain"])
        parent, _, last = name.rpartition(".")
        if name in sys.modules or (parent and parent not in sys.modules):
            return None
        if parent and last in namespace_of(sys.modules[parent]):
            return None
        self._follow_script(request)
        # These were set by an import that we have left out.
        ours = variables.changes(self._original, variables.snapshot())
        uncertain |= set(request["set_by_imports"]) - ours.keys()

        def check_read(variable: str | None) -> None:
            # At once, since the import may be about to dial MASTER_ADDR.
            if variable in uncertain:
                self._refuse(f"it depends on {variable}, which isn't known until the script runs")

        before = state.snapshot(self._hidden.get)
        with state.watching_reads(self._hidden.get) as used_state:
            trace = Trace(name, self._hidden, Output(hold=True), check_read)
            guard = guarding_drivers(self._hidden, lambda what: self._refuse(f"it starts {what}"))
            try:
                with guard, trace.watching(), self._audit.watching():
                    _import(name)
            except BaseException as error:
                self._refuse(f"it raised {type(error).__name__}: {error}")
        if leftover := leftover_of(trace.modules):
            self._refuse(leftover)

        new_packages = {module for module in trace.modules if "." not in module}
        native = trace.native_packages()
        names = {*trace.read_by_anyone(), variables.DIRECTORY}
        item = trace.item(
            variables.Reads(names, new_packages | native | trace.scanners, native), True
        )
        if not item.modules and not item.needs:
            return None
        for file in self._audit.files - item.sources.code.keys():
            (item.sources.code if is_library(file) else item.sources.data)[file] = stamp(file)
        # Every file is checked as a restart waits, and many imports read the same ones.
        for earlier in self._hidden.items:
            for file in item.sources.code.keys() & earlier.sources.code.keys():
                del item.sources.code[file]
        self._check_data_is_older(item.sources.data)
        for setting, value in state.snapshot(self._hidden.get).items():
            if before[setting] is not None and value != before[setting]:
                if not state.SETTINGS[setting].set:
                    self._refuse(f"it starts {setting}")
                item.state_after[setting] = value
        item.state_before = {
            setting: before[setting]
            for setting in {*used_state, *item.state_after}
            if before[setting] is not None
        }
        self._add(item)
        if item.modules:
            check_read(item.reads.first_of(uncertain))
            patches = {variables.PATCH + n for n in (*self._audit.names, *item.sources.origins)}
            check_read(min(uncertain & {*item.state_before, *patches}, default=None))
        return item

    def touch_template(self) -> None:
        """Reveal the template's modules and hide them again, as a rehearsal of the script's start.

        Most of that is the kernel's copying of pages that we share with the template.
        """
        state.snapshot(self._hidden.get)
        self._hidden.check_hidden()
        for item in self._hidden.items:
            self._hidden.reveal(item)
        self.hide()

    def hide(self) -> None:
        """Leave the process as it was before the first import, as far as a script can see."""
        self._hidden.hide()
        variables.apply(variables.changes(variables.snapshot(), self._original))
        self._set_added_path({})

    def _check_data_is_older(self, files: Iterable[str]) -> None:
        """The next worker would write such a file again, after we had found it unchanged."""
        for file in files:
            with contextlib.suppress(OSError):
                if os.path.isfile(file) and os.path.getmtime(file) >= self._job_began:
                    self._refuse(f"it reads {file}, which the job writes")

    def _follow_script(self, request: ImportRequest) -> None:
        """Do to the process what the script will have done since its last import."""
        reverted = {name: self._original.get(name) for name in self._settings}
        settings = {**reverted, **request["settings"]}
        changed = settings.items() - self._settings.items()
        try:
            variables.apply(dict(changed))
        except OSError as error:
            self._refuse(f"it needs the folder {error.filename}")
        self._settings = settings
        self._set_added_path(request["path"])

    def _set_added_path(self, positions: Mapping[str, int]) -> None:
        sys.path[:] = [entry for entry in sys.path if entry not in self._added_path]
        self._added_path = [entry for entry in positions if entry not in sys.path]
        for entry in self._added_path:
            sys.path.insert(positions[entry], entry)

    def _add(self, item: Preloaded) -> None:
        """Importing a package that is already loaded leaves no trace. So an item needs every
        earlier one that provided any package that its code names or its modules hold."""
        provided = {package_of(name) for each in item.with_needs() for name in each.modules}
        held = {
            package_of(str(namespace_of(value).get("__name__")))
            for module in item.modules.values()
            for value in list(namespace_of(module).values())
            if issubclass(type(value), ModuleType)
        }
        used = {*self._audit.names, *held, *provided} & self._providers.keys()
        earlier = {each for package in used for each in self._providers[package]}
        item.needs[:0] = (Need(each, {}) for each in self.items if each in earlier)
        for package in provided:
            self._providers[package].append(item)
        self.items.append(item)
        self._hidden.add([item], list(item.modules))


def _import(name: str) -> None:
    """The last part of the name may be a module, a name that a lazy package loads, or neither."""
    parent, _, last = name.rpartition(".")
    is_package = not parent or hasattr(sys.modules[parent], "__path__")
    if is_package and importlib.util.find_spec(name):
        importlib.import_module(name)
    elif parent:
        with contextlib.suppress(AttributeError):
            getattr(sys.modules[parent], last)
