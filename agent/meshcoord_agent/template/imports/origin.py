"""Whose code a file or a stack frame is: a library's, or the user's own."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import FrameType

OUR_PACKAGES = ("meshcoord", "meshcoord_hooks", "meshcoord_protocol")
# Python runs these before the script. They are the user's, wherever they are installed.
STARTUP_MODULES = ("sitecustomize", "usercustomize")

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# An editable install of ours is in no site-packages.
_OUR_FOLDERS = tuple(
    os.path.dirname(spec.origin) + os.sep
    for spec in map(PathFinder.find_spec, OUR_PACKAGES)
    if spec and spec.origin
)


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    """Whether a file is installed. An editable install is the user's own code."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return is_installed or file.startswith(("<frozen ", _STANDARD_LIBRARY, *_OUR_FOLDERS))


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first."""
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_standard(frame: FrameType) -> bool:
    return package_of(module_of(frame)) in sys.stdlib_module_names


def importing_libraries(frame: FrameType) -> Iterator[str]:
    """The packages as part of whose imports this frame runs, innermost first."""
    for each in stack(frame):
        if each.f_code.co_name == "<module>" and is_library(each.f_code.co_filename):
            module = module_of(each)
            if module not in ("__main__", *STARTUP_MODULES):
                yield package_of(module)
