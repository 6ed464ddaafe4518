"""What a script will import and which variables it will set, in order, read from its source.

It follows the user's own modules and calls to their functions. It can be wrong, and need not be
right: a warm worker checks the facts when it imports. Being right saves running a line twice.
"""

from __future__ import annotations

import ast
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from meshcoord_agent.command import Command
from meshcoord_agent.modules import find_module
from meshcoord_agent.script_writes import MaySet, Sets, Writes, last_name

_MOST_FILES = 200
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Match, ast.ExceptHandler)


@dataclass(frozen=True)
class Imports:
    """Of a library: not of the standard library, nor of the user's own code."""

    module: str


@dataclass(frozen=True)
class Mentions:
    """Of one of the names that the caller asked about, such as `torch.compile`."""

    name: str


Action = Imports | Mentions | Sets | MaySet


def read_script(
    command: Command,
    environment: Mapping[str, str],
    libraries: Collection[str],
    names: Collection[str] = (),
) -> Iterator[Action]:
    """`libraries` are packages that count as such wherever they are installed.

    It is lazy, so that a caller who has seen enough doesn't pay for the rest of a large project.
    """
    assert command.source
    reader = _Reader(command.home, environment, libraries, names)
    package = (command.module or "").rpartition(".")[0]
    if package:
        yield from reader.module(package, certain=True)
    yield from reader.file(command.source, _Scope(package, is_main=True), certain=True)
    yield from reader.functions_not_seen_called()


@dataclass(frozen=True)
class _Scope:
    package: str
    is_main: bool = False


class _Reader:
    def __init__(
        self,
        home: Path,
        environment: Mapping[str, str],
        libraries: Collection[str],
        names: Collection[str],
    ) -> None:
        self._names = names
        self._home = home
        self._libraries = libraries
        self._writes = Writes(environment, home)
        self._modules: set[str] = set()
        self._files_left = _MOST_FILES
        self._functions: dict[str, list[tuple[list[ast.stmt], _Scope]]] = {}

    def module(self, name: str, certain: bool) -> Iterator[Action]:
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
                    yield from self.file(Path(spec.origin), _Scope(spec.parent or ""), certain)

    def file(self, path: Path, scope: _Scope, certain: bool) -> Iterator[Action]:
        if self._files_left == 0:
            return
        self._files_left -= 1
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(path.read_bytes())
            yield from self._walk(tree.body, scope, certain)
        except (OSError, SyntaxError, ValueError, RecursionError):
            pass  # The worker will say what is wrong with it.

    def functions_not_seen_called(self) -> Iterator[Action]:
        while self._functions:
            yield from self._call(next(iter(self._functions)), certain=False)

    def _walk(self, nodes: Iterable[ast.AST], scope: _Scope, certain: bool) -> Iterator[Action]:
        for node in nodes:
            match node:
                case ast.FunctionDef(name, body=body) | ast.AsyncFunctionDef(name, body=body):
                    self._functions.setdefault(name, []).append((body, scope))
                case ast.Import(names):
                    for alias in names:
                        yield from self.module(alias.name, certain)
                case ast.ImportFrom(module, names, level):
                    yield from self._writes.of(node, certain)
                    base = scope.package.rsplit(".", level - 1)[0] if level else ""
                    for alias in names:
                        name = ".".join(filter(None, (base, module, alias.name)))
                        yield from self.module(name, certain)
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()]), body, orelse):
                    yield from self._walk(body if scope.is_main else orelse, scope, certain)
                case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                    yield from self._walk(node.orelse, scope, certain)
                case ast.Attribute(owner, attr) if f"{last_name(owner)}.{attr}" in self._names:
                    yield Mentions(f"{last_name(owner)}.{attr}")
                case _:
                    inner = certain and not isinstance(node, _BRANCHES)
                    yield from self._walk(ast.iter_child_nodes(node), scope, inner)
                    yield from self._writes.of(node, certain)
                    if isinstance(node, ast.Call):
                        yield from self._call(last_name(node.func), certain)

    def _call(self, name: str, certain: bool) -> Iterator[Action]:
        namesakes = self._functions.pop(name, [])
        for body, scope in namesakes:
            yield from self._walk(body, scope, certain and len(namesakes) == 1)

    def _is_users(self, package: str) -> bool:
        spec = find_module(package, self._home)
        if spec is None or package in self._libraries:
            return False
        where = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        return not {"site-packages", "dist-packages"} & set(Path(where).parts)
