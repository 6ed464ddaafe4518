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
from meshcoord_agent.template.variables import ANY_VARIABLE

_MOST_FILES = 200
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Match, ast.ExceptHandler)


@dataclass(frozen=True)
class Imports:
    """Of a library: not of the standard library, nor of the user's own code."""

    module: str


@dataclass(frozen=True)
class Sets:
    name: str
    # None removes the variable.
    value: str | None


@dataclass(frozen=True)
class MaySet:
    """Whether it happens, or with what value, is only known when the script runs."""

    name: str


Action = Imports | Sets | MaySet


def read_script(
    command: Command, environment: Mapping[str, str], libraries: Collection[str]
) -> Iterator[Action]:
    """`libraries` are packages that count as such wherever they are installed.

    It is lazy, so that a caller who has seen enough doesn't pay for the rest of a large project.
    """
    assert command.source
    reader = _Reader(command.home, environment, libraries)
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
        self, home: Path, environment: Mapping[str, str], libraries: Collection[str]
    ) -> None:
        self._home = home
        self._libraries = libraries
        self._environment: dict[str, str | None] = dict(environment)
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
                    base = scope.package.rsplit(".", level - 1)[0] if level else ""
                    for alias in names:
                        name = ".".join(filter(None, (base, module, alias.name)))
                        yield from self.module(name, certain)
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()]), body, orelse):
                    yield from self._walk(body if scope.is_main else orelse, scope, certain)
                case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                    yield from self._walk(node.orelse, scope, certain)
                case _:
                    inner = certain and not isinstance(node, _BRANCHES)
                    yield from self._walk(ast.iter_child_nodes(node), scope, inner)
                    yield from self._writes(node, certain)
                    if isinstance(node, ast.Call):
                        yield from self._call(_last_name(node.func), certain)

    def _call(self, name: str, certain: bool) -> Iterator[Action]:
        namesakes = self._functions.pop(name, [])
        for body, scope in namesakes:
            yield from self._walk(body, scope, certain and len(namesakes) == 1)

    def _writes(self, node: ast.AST, certain: bool) -> Iterator[Action]:
        for key, value in self._assignments(node):
            match key, value:
                case ast.Constant(str(name)), ast.Constant(str() | None as text) if certain:
                    self._environment[name] = text
                    yield Sets(name, text)
                case ast.Constant(str(name)), _:
                    yield MaySet(name)
                case _:
                    yield MaySet(ANY_VARIABLE)

    def _assignments(self, node: ast.AST) -> Iterable[tuple[ast.AST | None, ast.AST | None]]:
        """The key and the value of each write to the environment; None where it can't be told."""
        match node:
            case ast.Assign(targets, value):
                return [(key, value) for key in map(_environ_key, targets) if key]
            case ast.Delete(targets):
                return [(key, ast.Constant(None)) for key in map(_environ_key, targets) if key]
            case ast.AugAssign(target) if key := _environ_key(target):
                return [(key, None)]
            case ast.AugAssign(target) if _is_environ(target):
                return [(None, None)]
            case ast.Call(function, [name, *_]) if _last_name(function) in ("putenv", "unsetenv"):
                return [(name, None)]
            case ast.Call(ast.Attribute(owner, method), args, keywords) if _is_environ(owner):
                return self._method(method, args, keywords)
        return []

    def _method(
        self, method: str, args: list[ast.expr], keywords: list[ast.keyword]
    ) -> Iterable[tuple[ast.AST | None, ast.AST | None]]:
        match method, args:
            case "setdefault", [ast.Constant(str(name)), _] if (
                self._environment.get(name) is not None
            ):
                return []
            case "setdefault", [key, value]:
                return [(key, value)]
            case "pop", [key, *_]:
                return [(key, ast.Constant(None))]
            case "update", [] | [ast.Dict()]:
                pairs = [
                    p
                    for d in args
                    if isinstance(d, ast.Dict)
                    for p in zip(d.keys, d.values, strict=True)
                ]
                return [*pairs, *((ast.Constant(k.arg), k.value) for k in keywords)]
            case "update" | "clear", _:
                return [(None, None)]
        return []

    def _is_users(self, package: str) -> bool:
        spec = find_module(package, self._home)
        if spec is None or package in self._libraries:
            return False
        where = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        return not {"site-packages", "dist-packages"} & set(Path(where).parts)


def _last_name(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
    return ""


def _is_environ(node: ast.AST) -> bool:
    return _last_name(node) in ("environ", "environb")


def _environ_key(node: ast.AST) -> ast.AST | None:
    return node.slice if isinstance(node, ast.Subscript) and _is_environ(node.value) else None
