"""The ways in which one piece of a script's source can change its environment."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from meshcoord_agent.template.imports import state
from meshcoord_agent.template.imports.variables import AFFINITY, ANY_VARIABLE, DIRECTORY

# A key and its value, each None where it can't be told.
_Pairs = list[tuple[ast.AST | None, ast.AST | None]]


@dataclass(frozen=True)
class Sets:
    name: str
    # None removes the variable.
    value: str | None


@dataclass(frozen=True)
class MaySet:
    """Whether it happens, or with what value, is only known when the script runs."""

    name: str


class EnvWriteScanner:
    def __init__(self, environment: Mapping[str, str], home: Path) -> None:
        self._environment: dict[str, str | None] = dict(environment)
        self._home = home
        self._aliases = {"environ", "environb"}

    def of(self, node: ast.AST, certain: bool) -> Iterator[Sets | MaySet]:
        """The writes to the environment in one node. `certain` is false if it may not run."""
        for key, value in self._pairs(node):
            match key, value:
                case ast.Constant(str(name)), ast.Constant(str() | None as text) if certain:
                    self._environment[name] = text
                    yield Sets(name, text)
                case ast.Constant(str(name)), _:
                    yield MaySet(name)
                case _:
                    yield MaySet(ANY_VARIABLE)

    def _pairs(self, node: ast.AST) -> _Pairs:
        match node:
            case ast.ImportFrom("os", names):
                self._aliases |= {n.asname for n in names if n.asname and n.name == "environ"}
            case ast.Assign(targets, value) if self._is_environ(value):
                self._aliases |= {last_name(target) for target in targets} - {""}
            case ast.Assign(targets, value):
                return [(key, value) for key in map(self._key, targets) if key]
            case ast.Delete(targets):
                return [(key, ast.Constant(None)) for key in map(self._key, targets) if key]
            case ast.AugAssign(target) if self._key(target) or self._is_environ(target):
                return [(self._key(target), None)]
            case ast.Call(ast.Attribute(owner, method), args, keywords) if self._is_environ(owner):
                return self._method(method, args, keywords)
            case ast.Call(function, args, keywords):
                return self._function(last_name(function), args, keywords)
        return []

    def _method(self, method: str, args: list[ast.expr], keywords: list[ast.keyword]) -> _Pairs:
        named: _Pairs = [(ast.Constant(keyword.arg), keyword.value) for keyword in keywords]
        match method, args:
            case "setdefault", [ast.Constant(str(name)) as key, value]:
                return [(key, value)] if self._environment.get(name) is None else []
            case "pop", [key, *_]:
                return [(key, ast.Constant(None))]
            case "update", []:
                return named
            case "update", [ast.Dict(keys, values)]:
                return [*zip(keys, values, strict=True), *named]
            case "setdefault" | "update" | "clear" | "popitem" | "__setitem__", _:
                return [(None, None)]
        return []

    def _function(self, name: str, args: list[ast.expr], keywords: list[ast.keyword]) -> _Pairs:
        match name, args:
            case "putenv" | "unsetenv", [key, *_]:
                return [(key, None)]
            case ("sched_setaffinity" | "cpu_affinity", [_, *_]):
                return [(ast.Constant(AFFINITY), None)]
            case "set_default_dtype", _:
                return [(ast.Constant(state.DEFAULT_DTYPE), None)]
            case "update", [ast.Constant(state.JAX_X64) as key, *_]:
                return [(key, None)]
            case "chdir", _:
                return [(ast.Constant(DIRECTORY), None)]
            case "load_dotenv", [] if all(k.arg in ("override", "verbose") for k in keywords):
                return [(ast.Constant(key), None) for key, _ in dotenv_settings(self._home)]
            case "load_dotenv" | "exec", _:
                return [(None, None)]
        return []

    def _is_environ(self, node: ast.AST) -> bool:
        return last_name(node) in self._aliases

    def _key(self, node: ast.AST) -> ast.AST | None:
        if isinstance(node, ast.Subscript) and self._is_environ(node.value):
            return node.slice
        return None


def dotenv_files(home: Path) -> list[Path]:
    return [folder / ".env" for folder in (Path.cwd(), home, *home.parents)]


def dotenv_settings(home: Path) -> Iterator[tuple[str, str]]:
    """The values are as they are written, which is not always what `load_dotenv` makes of them."""
    for file in dotenv_files(home):
        with contextlib.suppress(OSError):
            text = file.read_text(errors="replace")
            for name, value in re.findall(r"^\W*(?:export +)?(\w+)\W*?=(.*)", text, re.MULTILINE):
                yield name, value.strip().strip("'\"")


def last_name(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
    return ""
