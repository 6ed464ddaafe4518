"""Where a worker would find a module, worked out without importing it or its parents."""

from __future__ import annotations

import importlib.util
from importlib.machinery import FileFinder, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path

from meshcoord_agent.script.installed import is_library


def find_module(name: str, home: Path | None = None) -> ModuleSpec | None:
    """Where a module would be found, if `home` is first on the worker's sys.path."""
    parts = name.split(".")
    if not all(parts):
        return None
    spec = PathFinder.find_spec(parts[0], [str(home)]) if home else None
    if not (spec and spec.origin):
        try:
            spec = importlib.util.find_spec(parts[0]) or spec
        except ValueError:  # It is loaded here, and has no spec.
            return None
    for end in range(2, len(parts) + 1):
        folders = (spec.submodule_search_locations or ()) if spec else ()
        finders = (FileFinder(folder, (SourceFileLoader, [".py"])) for folder in folders)
        spec = next(filter(None, (f.find_spec(".".join(parts[:end])) for f in finders)), None)
    return spec


def is_installed(package: str, home: Path) -> bool:
    """Whether a worker would import it from a library, and not from the user's own code."""
    spec = find_module(package, home)
    folders = (spec.submodule_search_locations or ()) if spec else ()
    return bool(spec and is_library(spec.origin or next(iter(folders), "")))
