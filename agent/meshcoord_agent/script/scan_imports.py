"""What a script imports and calls, read from its source.

It follows the user's own modules and calls to their functions. It serves only to choose defaults.
"""

from __future__ import annotations

import ast
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from meshcoord_agent.script.command import Command
from meshcoord_agent.script.find_module import find_module, is_installed

_MOST_FILES = 200


@dataclass(frozen=True)
class Imports:
    """An import of a library, which is neither the standard library nor the user's own code."""

    module: str


@dataclass(frozen=True)
class Calls:
    function: str


@dataclass(frozen=True)
class Sets:
    variable: str
    # Empty unless it is written out.
    value: str = ""


Action = Imports | Calls | Sets


class Depth(Enum):
    """How much of a script to read."""

    TOP_LEVEL = auto()
    CALLED_FUNCTIONS = auto()
    ALL_FUNCTIONS = auto()


def read_script(
    command: Command, libraries: Collection[str], depth: Depth = Depth.ALL_FUNCTIONS
) -> Iterator[Action]:
    """What a script does, in order. `libraries` count as such wherever they are installed.

    It is lazy, so that a caller who has seen enough doesn't pay for the rest of a large project.
    """
    assert command.source
    reader = _Reader(command.home, libraries, depth)
    package = (command.module or "").rpartition(".")[0]
    if package:
        yield from reader.module(package)
    yield from reader.file(command.source, _Scope(package, is_main=True))
    if depth is Depth.ALL_FUNCTIONS:
        yield from reader.functions_not_seen_called()


def imports_a_library(command: Command) -> bool:
    actions = read_script(command, ["meshcoord"]) if command.source else ()
    return any(isinstance(action, Imports) for action in actions)


@dataclass(frozen=True)
class _Scope:
    package: str
    is_main: bool = False


class _Reader:
    def __init__(self, home: Path, libraries: Collection[str], depth: Depth) -> None:
        self._depth = depth
        self._home = home
        self._libraries = libraries
        self._modules: set[str] = set()
        self._files_left = _MOST_FILES
        self._functions: dict[str, list[tuple[list[ast.stmt], _Scope]]] = {}

    def module(self, name: str) -> Iterator[Action]:
        parts = name.split(".")
        if parts[0] in sys.stdlib_module_names:
            return
        if not self._is_users(parts[0]):
            yield Imports(name)
            return
        for parent in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
            if parent not in self._modules:
                self._modules.add(parent)
                if (spec := find_module(parent, self._home)) and spec.origin:
                    yield from self.file(Path(spec.origin), _Scope(spec.parent or ""))

    def file(self, path: Path, scope: _Scope) -> Iterator[Action]:
        if self._files_left == 0:
            return
        self._files_left -= 1
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(path.read_bytes())
            yield from self._walk(tree.body, scope)
        except (OSError, SyntaxError, ValueError, RecursionError):
            pass  # The worker will say what is wrong with it.

    def functions_not_seen_called(self) -> Iterator[Action]:
        while self._functions:
            yield from self._call(next(iter(self._functions)))

    def _walk(self, nodes: Iterable[ast.AST], scope: _Scope) -> Iterator[Action]:
        for node in nodes:
            match node:
                case ast.FunctionDef(name, body=body) | ast.AsyncFunctionDef(name, body=body):
                    if self._depth is not Depth.TOP_LEVEL:
                        self._functions.setdefault(name, []).append((body, scope))
                case ast.Import(names):
                    for alias in names:
                        yield from self.module(alias.name)
                case ast.ImportFrom(module, names, level):
                    base = scope.package.rsplit(".", level - 1)[0] if level else ""
                    for alias in names:
                        yield from self.module(".".join(filter(None, (base, module, alias.name))))
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()]), body, orelse):
                    yield from self._walk(body if scope.is_main else orelse, scope)
                case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                    yield from self._walk(node.orelse, scope)
                case ast.Assign(
                    [ast.Subscript(_, ast.Constant(str(key)))], ast.Constant(str(text))
                ):
                    yield Sets(key, text)
                case ast.Subscript(_, ast.Constant(str(key)), ast.Store()):
                    yield Sets(key)
                case ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments):
                    yield from self._walk(ast.iter_child_nodes(node), scope)
                    yield from self._call(name) if name in self._functions else [Calls(name)]
                    match name, arguments:
                        case "setdefault", [ast.Constant(str(key)), ast.Constant(str(text))]:
                            yield Sets(key, os.environ.get(key, text))
                        case "setdefault", [ast.Constant(str(key)), _]:
                            yield Sets(key)
                case _:
                    yield from self._walk(ast.iter_child_nodes(node), scope)

    def _call(self, name: str) -> Iterator[Action]:
        for body, scope in self._functions.pop(name, []):
            yield from self._walk(body, scope)

    def _is_users(self, package: str) -> bool:
        if package in self._libraries or not find_module(package, self._home):
            return False
        return not is_installed(package, self._home)
