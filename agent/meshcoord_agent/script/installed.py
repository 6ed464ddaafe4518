"""Whose code a file is: a library's, or the user's own."""

from __future__ import annotations

import os
from importlib.machinery import PathFinder

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# An editable install of ours is in no site-packages.
_OUR_FOLDERS = tuple(
    os.path.dirname(spec.origin) + os.sep
    for spec in map(PathFinder.find_spec, ("meshcoord", "meshcoord_hooks", "meshcoord_protocol"))
    if spec and spec.origin
)
_AGENTS_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def installed_as(file: str) -> str | None:
    """A file's path below site-packages. Empty for Python's own and ours, and None for a user's.

    An editable install is the user's own code.
    """
    for folder in ("/site-packages/", "/dist-packages/"):
        if folder in f"{file}/":
            return file.rpartition(folder[:-1])[2][1:]
    is_ours = file.startswith(("<frozen ", _STANDARD_LIBRARY, _AGENTS_FOLDER, *_OUR_FOLDERS))
    return "" if is_ours else None


def is_library(file: str) -> bool:
    return installed_as(file) is not None


def package_of(module: str) -> str:
    return module.partition(".")[0]
