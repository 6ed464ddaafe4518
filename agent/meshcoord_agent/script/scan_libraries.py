"""What an installed library is built on, found without importing it."""

from __future__ import annotations

import contextlib
import re
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path

from meshcoord_agent.script.find_module import find_module

_MOST_FILES = 300
# Outright, or in an extra of that name. An extra for a library's own tests says nothing.
_TORCH_REQUIREMENT = re.compile(r"""torch(?![\w.-])(?!.*extra *== *["'](?!torch["']))""")
# Only unindented ones, which are under no condition. Parsing would take a hundred times as long.
_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*|.*)", re.MULTILINE)
_IMPORTED_NAME = re.compile(r"(?:^|[(,])\s*([\w.]+)")
_KNOWN_TO_NEED_NONE = {"numpy", "meshcoord", *sys.stdlib_module_names}


def requires_torch(package: str) -> bool:
    import importlib.metadata  # Not at the top, where it would hold up the template's start.

    try:
        requirements = importlib.metadata.requires(package) or ()
    except importlib.metadata.PackageNotFoundError:
        return False
    return any(map(_TORCH_REQUIREMENT.match, requirements))


def packages_reached(modules: Iterable[str], wanted: Collection[str]) -> set[str]:
    """Those of the `wanted` packages that these modules are sure to import, however indirectly."""
    queue, seen, reached = deque(modules), set[str](), set[str]()
    files_left = _MOST_FILES
    while queue and files_left:
        name = queue.popleft()
        if (package := name.partition(".")[0]) in wanted:
            reached.add(package)
        elif name not in seen and package not in _KNOWN_TO_NEED_NONE:
            seen.add(name)
            queue.append(name.rpartition(".")[0] or name)
            if (spec := find_module(name)) and (spec.origin or "").endswith(".py"):
                files_left -= 1
                queue += _imports_in(Path(spec.origin or ""), spec.parent or "")
    return reached


def _imports_in(file: Path, package: str) -> Iterator[str]:
    with contextlib.suppress(OSError, ImportError):
        for source, names in _IMPORT.findall(file.read_text(encoding="utf-8", errors="replace")):
            prefix = f"{resolve_name(source, package)}." if source else ""
            yield from (prefix + name for name in _IMPORTED_NAME.findall(names))
