"""Runs a hook of ours on a library's module as soon as that is imported, if it ever is."""

import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class AfterImport:
    """A finder for `sys.meta_path`. Each hook gets the namespace of the module of its name."""

    def __init__(self, hooks: "dict[str, Callable[[dict[str, Any]], None]]") -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: "Any", target: object = None) -> "Any":
        if name not in self._hooks:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, path) for finder in others)
        if (spec := next(filter(None, found), None)) and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_hook(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve a whole zip file.
                    vars(spec.loader).pop("exec_module", None)
                    try:  # noqa: SIM105, since that import would slow every Python.
                        self._hooks[name](vars(module))
                    except (LookupError, AttributeError):
                        pass  # A version of the library that we don't know runs without the hook.

            vars(spec.loader)["exec_module"] = execute_then_hook
        return spec
