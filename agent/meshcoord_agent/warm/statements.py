"""Marks in a module's code, at which its run can be paused. Each raises an audit event.

One goes before each statement, and tells its kind. Another goes after the script's last import.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

# A plain statement only defines names. Any other may do anything.
PLAIN, STATEMENT, END = "meshcoord.plain", "meshcoord.statement", "meshcoord.end"
# The files that have been compiled with marks.
marked_files: set[str] = set()

# What scripts call among their imports, and what does the same in every worker.
_PLAIN_CALLS = re.compile(
    r"os\.(environ\.(get|setdefault|pop|update)|getenv|getcwd|path\.(join|dirname|abspath|basename))"
    r"|sys\.path\.(insert|append)|warnings\.(filterwarnings|simplefilter)|re\.compile"
    r"|(logging\.)?getLogger|(typing\.)?TypeVar|(dataclasses\.)?(dataclass|field)"
    r"|(pathlib\.)?Path(\(__file__\)\.resolve)?|torch\.(no_grad|inference_mode)"
    r"|bool|dict|float|int|len|list|print|set|str|tuple|classmethod|property|staticmethod"
)
_PLAIN_STATEMENTS = (
    *(ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.Expr, ast.Pass, ast.Delete),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.If, ast.Try, ast.Global),
)


def compile_with_marks(source: bytes, path: str, is_main: bool) -> CodeType:
    try:
        tree: Any = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        if is_main:
            _mark_end(tree)
        _mark_statements(tree.body)
        tree.body.append(_mark(PLAIN, tree.body[-1] if tree.body else tree))
        code: CodeType = compile(tree, path, "exec", dont_inherit=True)
    except RecursionError:  # Python compiles deeper code from its text than from a tree.
        sys.audit(END)
        return compile(source, path, "exec", dont_inherit=True)
    marked_files.add(path)
    return code


def _mark_statements(body: list[ast.stmt]) -> None:
    marked = []
    for statement in body:
        match statement:
            case ast.Expr(ast.Constant()) | ast.ImportFrom("__future__"):
                pass  # These must stay first.
            case _ if _is_mark(statement):
                pass
            case _ if _is_plain(statement):
                marked.append(_mark(PLAIN, statement))
            case _:
                marked.append(_mark(STATEMENT, statement))
        for block in _blocks(statement):
            _mark_statements(block)
        marked.append(statement)
    body[:] = marked


def _is_plain(node: ast.AST, is_whole: bool = False) -> bool:
    """Unless `is_whole`, the blocks of an `if` or `try` are left to be judged by themselves."""
    parts: list[ast.AST] = list(ast.iter_child_nodes(node))
    called = getattr(node, "decorator_list", [])
    match node:
        case ast.stmt() if not isinstance(node, _PLAIN_STATEMENTS):
            return False
        case ast.Attribute(attr="rank"):  # See `variables.Variables.settle`.
            return False
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            parts = [part for part in parts if not isinstance(part, ast.stmt)]
        case ast.If() | ast.Try() if not is_whole:
            parts = [part for part in parts if isinstance(part, ast.expr)]
        case ast.Lambda(arguments):
            parts = [arguments]
        case ast.Call(ast.Attribute(attr="realpath"), [ast.Name("__file__")]):
            pass
        case ast.Call(function):
            called = [function]
    names = (ast.unparse(each.func if isinstance(each, ast.Call) else each) for each in called)
    return all(map(_PLAIN_CALLS.fullmatch, names)) and all(_is_plain(p, True) for p in parts)


def _mark_end(tree: ast.Module) -> None:
    """The imports with which a function begins count too, if the script calls it."""
    openers = {
        each.name: each.body
        for each in tree.body
        if isinstance(each, ast.FunctionDef) and _leading_imports(each.body)
    }

    def mark(body: list[ast.stmt]) -> bool:
        for index, statement in reversed(list(enumerate(body))):
            match statement:
                case ast.Expr() | ast.Raise() if its := openers.get(_first_called(statement)):
                    its.insert(_leading_imports(its), _mark(END, its[0]))
                case ast.If(ast.Compare(ast.Name("__name__")), its) if mark(its):
                    pass
                case _ if not _has_import(statement):
                    continue
                # The script may have trained by the time that it makes an optional import.
                case ast.If() | ast.Try() if not _follows_imports(body[:index]):
                    continue
            body.insert(index + 1, _mark(END, statement))
            return True
        return False

    if not mark(tree.body):
        first = 0 if ast.get_docstring(tree) is None else 1
        tree.body.insert(first, _mark(END, tree.body[0] if tree.body else tree))


def _first_called(statement: ast.stmt) -> str:
    """The function in `main()`, `sys.exit(main())` or `raise SystemExit(main())`."""
    found = re.fullmatch(r"(?:.*[eE]xit\()?(\w+)\(.*", ast.unparse(statement))
    return found[1] if found else ""


def _has_import(statement: ast.stmt) -> bool:
    """Whether it is one, or an `if` or `try` that begins with one."""
    if isinstance(statement, ast.If | ast.Try):
        return bool(_leading_imports(statement.body))
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _follows_imports(earlier: list[ast.stmt]) -> bool:
    last = next((s for s in reversed(earlier) if _has_import(s) or not _is_plain(s, True)), None)
    return last is None or _has_import(last)


def _leading_imports(body: list[ast.stmt]) -> int:
    """How many statements there are up to the last import that has only plain ones before it."""
    end = 0
    for count, statement in enumerate(body, start=1):
        if not _is_plain(statement, is_whole=True):
            break
        end = count if _has_import(statement) else end
    return end


def _blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    match statement:
        case ast.If(_, body, orelse):
            yield from filter(None, (body, orelse))
        case ast.Try(body, handlers, orelse, finalbody):
            yield from filter(None, (body, *(each.body for each in handlers), orelse, finalbody))


def _mark(event: str, at: ast.AST) -> ast.stmt:
    line = getattr(at, "lineno", 1)
    [mark] = ast.parse(f"__import__('sys').audit({event!r})").body
    vars(mark)["is_mark"] = True
    return ast.increment_lineno(mark, line - 1)


def _is_mark(statement: ast.stmt) -> bool:
    return "is_mark" in vars(statement)
