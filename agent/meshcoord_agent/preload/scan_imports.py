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
from enum import Enum, auto
from pathlib import Path

from meshcoord_agent.preload.command import Command
from meshcoord_agent.preload.find_module import find_module, is_installed
from meshcoord_agent.preload.scan_env_writes import EnvWriteScanner, MaySet, Sets, last_name
from meshcoord_agent.template.imports.origin import STARTUP_MODULES, package_of
from meshcoord_agent.template.imports.variables import PER_GENERATION

_MOST_FILES = 200
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Match, ast.ExceptHandler)
# What scripts commonly call among their imports.
_REPEATABLE = frozenset(
    """
    get getenv setdefault pop update load_dotenv insert append abspath dirname join realpath getcwd
    expanduser Path resolve str int len getLogger filterwarnings simplefilter TypeVar dataclass
    field home cpu_count
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Imports:
    """An import of a library, which is neither the standard library nor the user's own code."""

    module: str
    # It is under no condition.
    is_certain: bool = True


@dataclass(frozen=True)
class Uses:
    """A use of a name in a library, such as `transformers.Trainer`, which a lazy package loads."""

    name: str


@dataclass(frozen=True)
class Patches:
    """An assignment to an imported thing, as in `torch.load = ...`, or to sys.modules."""

    name: str


@dataclass(frozen=True)
class Calls:
    function: str
    # Calling it once more, in a new process, would do no harm and show no difference.
    is_repeatable: bool


@dataclass(frozen=True)
class AddsPath:
    """An insertion at the front of sys.path."""

    entry: str


@dataclass(frozen=True)
class Opens:
    """The start of one of the user's source files."""

    file: Path


@dataclass(frozen=True)
class Mentions:
    """A mention of a name that the caller asked about, such as `torch.compile`."""

    name: str


Action = Imports | Uses | Patches | Mentions | Calls | AddsPath | Opens | Sets | MaySet


class Depth(Enum):
    """How much of a script to read."""

    TOP_LEVEL = auto()
    CALLED_FUNCTIONS = auto()
    ALL_FUNCTIONS = auto()


def is_repeatable(action: Action) -> bool:
    return not isinstance(action, Calls) or action.is_repeatable


def read_script(
    command: Command,
    environment: Mapping[str, str],
    libraries: Collection[str],
    names: Collection[str] = (),
    depth: Depth = Depth.ALL_FUNCTIONS,
) -> Iterator[Action]:
    """What a script does, in order. `libraries` count as such wherever they are installed.

    It is lazy, so that a caller who has seen enough doesn't pay for the rest of a large project.
    """
    assert command.source
    reader = _Reader(command.home, environment, libraries, names, depth)
    for spec in filter(None, map(find_module, STARTUP_MODULES)):
        actions = reader.file(Path(spec.origin or ""), _Scope(""), certain=True)
        yield from (action for action in actions if isinstance(action, Sets | MaySet | Patches))
    package = (command.module or "").rpartition(".")[0]
    if package:
        yield from reader.module(package, certain=True)
    yield from reader.file(command.source, _Scope(package, is_main=True), certain=True)
    if depth is Depth.ALL_FUNCTIONS:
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
        depth: Depth,
    ) -> None:
        self._depth = depth
        self._names = names
        self._home = home
        self._libraries = libraries
        self._writes = EnvWriteScanner(environment, home)
        self._modules: set[str] = set()
        # What each imported name stands for, in any of the files.
        self._aliases: dict[str, str] = {}
        self._files_left = _MOST_FILES
        self._functions: dict[str, list[tuple[list[ast.stmt], _Scope]]] = {}

    def module(self, name: str, certain: bool) -> Iterator[Action]:
        parts = name.split(".")
        if parts[0] in sys.stdlib_module_names:
            return
        if not self._is_users(parts[0]):
            yield Imports(name, certain)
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
        yield Opens(path)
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
                    if self._depth is not Depth.TOP_LEVEL:
                        self._functions.setdefault(name, []).append((body, scope))
                case ast.Import(names):
                    for alias in names:
                        bound = alias.name if alias.asname else package_of(alias.name)
                        self._aliases[alias.asname or bound] = bound
                        yield from self.module(alias.name, certain)
                case ast.ImportFrom(module, names, level):
                    yield from self._writes.of(node, certain)
                    base = scope.package.rsplit(".", level - 1)[0] if level else ""
                    for alias in names:
                        name = ".".join(filter(None, (base, module, alias.name)))
                        self._aliases[alias.asname or alias.name] = name
                        yield from self.module(name, certain)
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()]), body, orelse):
                    yield from self._walk(body if scope.is_main else orelse, scope, certain)
                case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                    yield from self._walk(node.orelse, scope, certain)
                case ast.Constant(str(text)) if text in PER_GENERATION:
                    yield Calls("getenv", is_repeatable=False)
                case ast.Attribute(owner, attr, ast.Store()) if self._is_in_library(owner):
                    yield Patches(attr)
                case ast.Subscript(
                    ast.Attribute(attr="modules"), ast.Constant(str(n)), ast.Store()
                ):
                    yield Patches(package_of(n))
                case ast.Attribute(owner, attr) if f"{last_name(owner)}.{attr}" in self._names:
                    yield Mentions(f"{last_name(owner)}.{attr}")
                case _:
                    inner = certain and not isinstance(node, _BRANCHES)
                    yield from self._walk(ast.iter_child_nodes(node), scope, inner)
                    yield from self._writes.of(node, certain)
                    if isinstance(node, ast.Call):
                        yield from self._on_call(node, certain)
                    elif isinstance(node, ast.Attribute) and (used := self._dotted(node)):
                        yield Uses(used)

    def _on_call(self, node: ast.Call, certain: bool) -> Iterator[Action]:
        match node.func, node.args:
            case ast.Attribute(ast.Attribute(attr="path"), "insert"), [_, ast.Constant(str(entry))]:
                yield AddsPath(entry)
            case ast.Name("setattr"), [owner, ast.Constant(str(name)), _] if self._dotted(owner):
                yield Patches(name)
        if (name := last_name(node.func)) in self._functions:
            yield from self._call(name, certain)
        else:
            yield Calls(name, name in _REPEATABLE)

    def _is_in_library(self, node: ast.AST) -> bool:
        """Whether a patch of this name could matter to a library's import.

        The streams and hooks of `sys` don't: they are seen to when the module is imported.
        """
        return (dotted := self._dotted(node)) is not None and dotted != "sys"

    def _dotted(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute) and (owner := self._dotted(node.value)):
            return f"{owner}.{node.attr}"
        return self._aliases.get(node.id) if isinstance(node, ast.Name) else None

    def _call(self, name: str, certain: bool) -> Iterator[Action]:
        namesakes = self._functions.pop(name, [])
        for body, scope in namesakes:
            yield from self._walk(body, scope, certain and len(namesakes) == 1)

    def _is_users(self, package: str) -> bool:
        if package in self._libraries or not find_module(package, self._home):
            return False
        return not is_installed(package, self._home)
