"""Applies a patch as soon as its module is imported, if that has all that the patch needs."""

from __future__ import annotations

import sys
from functools import reduce
from importlib.machinery import PathFinder

from meshcoord_hooks.features import Feature
from meshcoord_hooks.hints import Any, Callable


class Patch:
    def __init__(
        self, feature: Feature, module: str, apply: Callable[[Any], object], *needs: str
    ) -> None:
        """`apply` gets the module. `needs` are the dotted names in that which it relies on."""
        self.feature, self.module, self.apply, self.needs = feature, module, apply, needs


def wrap(feature: Feature, module: str, before: Any, *paths: str, needs: Any = ()) -> Patch:
    """A patch that has each of these functions first call `before`, as in `Feature.wrap`."""

    def apply(found: Any) -> None:
        for *owners, name in (path.split(".") for path in paths):
            feature.wrap(reduce(getattr, owners, found), name, before)

    return Patch(feature, module, apply, *paths, *needs)


def misfit(module: Any, needs: tuple[str, ...]) -> str:
    """The first of these names that the module lacks, as a reason. Empty if it has them all."""
    for path in needs:
        try:
            reduce(getattr, path.split("."), module)
        except AttributeError:
            return _lacks(f"{module.__name__}.{path}")
    return ""


def _lacks(path: str) -> str:
    package = path.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", "")
    return f"{f'{package} {version}' if version else 'this Python'} has no {path}"


class Patcher:
    """A finder for `sys.meta_path`, which holds the patches whose modules are yet to come."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Patch]] = {}
        self._known: set[Patch] = set()

    def add(self, patches: list[Patch]) -> None:
        for patch in (each for each in patches if each not in self._known):
            self._known.add(patch)
            self._waiting.setdefault(patch.module, []).append(patch)
        for name in [name for name in self._waiting if name in sys.modules]:
            self._apply(name, sys.modules[name])
        if self._waiting and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        if name not in self._waiting:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, path) for each in others if hasattr(each, "find_spec"))
        if (spec := next(filter(None, found), None)) and spec.loader:
            with self._waiting[name][0].feature:
                self._follow(spec.loader, name)
        return spec

    def _follow(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def execute_then_patch(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # One loader may serve a whole zip file.
                vars(loader).pop("exec_module", None)
                self._apply(name, module)

        vars(loader)["exec_module"] = execute_then_patch

    def _apply(self, name: str, module: Any) -> None:
        for patch in self._waiting.pop(name, ()):
            with patch.feature:
                if why := misfit(module, patch.needs):
                    patch.feature.turn_off(why)
                elif patch.feature.is_on:
                    patch.apply(module)
        # A submodule that has been renamed would be awaited for ever.
        for later in [each for each in self._waiting if each.startswith(f"{name}.")]:
            folders = getattr(sys.modules.get(later.rpartition(".")[0]), "__path__", None)
            if folders and later not in sys.modules and not PathFinder.find_spec(later, folders):
                for patch in self._waiting.pop(later):
                    patch.feature.turn_off(_lacks(later))
