"""Telling a script's calls of `train()` or `fit()` apart, in the same way after a restart.

Counting them wouldn't do, since a script may leave out the calls whose results it finds.
"""

from __future__ import annotations

import ast
import dataclasses
import inspect
import linecache
import sys
from argparse import Namespace
from collections.abc import Mapping
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from meshcoord._snapshots.values import plain
from meshcoord_hooks.torch.waits import walk

_OTHER_LOOPS = (ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Their frames lead from the script's call to us, or start the script.
_NOT_CALLERS = ("meshcoord", "transformers.", "lightning.", "pytorch_lightning.", "runpy")

_named: set[str] = set()


class Call(NamedTuple):
    # A hash of its numbers, and of the variables of the loops around it.
    settings: str
    # A hash of all that is known of it. Empty if that may be the same for another call.
    name: str


def identify_call(numbers: Any, names: Any, ends: dict[str, Any]) -> Call:
    """A name that turns out to be two calls' is taken out of `ends`."""
    frames = [
        frame
        for frame in walk(sys._getframe())
        if not str(frame.f_globals.get("__name__")).startswith(_NOT_CALLERS)
    ]
    loops = [values for frame in frames for values in _loops_around(frame)]
    settings = _hash([numbers, loops])
    name = _hash([settings, names, sys.argv, [frame.f_lineno for frame in frames]])
    is_certain = all(loops) and name not in _named
    if not is_certain:
        ends.pop(name, None)
    _named.add(name)
    return Call(settings, name if is_certain else "")


def _loops_around(frame: FrameType) -> list[list[Any]]:
    """For each, the values that tell this turn from its others. Only a `for` has any."""
    source, line = "".join(linecache.getlines(frame.f_code.co_filename)), frame.f_lineno
    try:
        unvisited: list[Any] = list(ast.parse(source).body)
    except SyntaxError:  # It has been edited.
        return [[]]
    loops: list[list[Any]] = []
    for node in unvisited:
        if not getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line):
            continue
        unvisited += ast.iter_child_nodes(node)
        is_map = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("map")
        if is_map or isinstance(node, _OTHER_LOOPS):
            loops.append([])
        elif isinstance(node, ast.For):
            loops.append(_values_of(node.target, frame))
    return loops


def _values_of(target: ast.expr, frame: FrameType) -> list[Any]:
    names = (node.id for node in ast.walk(target) if isinstance(node, ast.Name))
    variables = frame.f_globals | dict(frame.f_locals)
    try:
        return [_described(variables[name]) for name in names]
    except (KeyError, ValueError, RecursionError):
        return []


def _described(value: Any) -> Any:
    """Raises ValueError for an object whose contents can't be told."""
    if inspect.isclass(value) or (inspect.isfunction(value) and "<" not in value.__qualname__):
        return value.__module__, value.__qualname__
    if isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", value)
    if isinstance(value, Mapping):
        value = list(value.items())
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    return plain.encode(value)


def _hash(value: Any) -> str:
    return xxh3_64_hexdigest(ascii(value).encode())
