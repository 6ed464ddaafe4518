"""Which variables the loaded modules and conda's active environment set.

One that a file only reads, or mentions in its help, may be the user's secret. Nothing is loaded
or activated again to find out, since a site's scripts may do anything.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

_MODULE_SECONDS = 60


class _Language(NamedTuple):
    # Comments and messages.
    prose: str
    # Its groups are names.
    setting: str

    def names_set_in(self, text: str) -> Iterator[str]:
        for match in re.finditer(self.setting, re.sub(self.prose, "", text)):
            yield from filter(None, match.groups())


_LUA = _Language(
    r"(?m)^\s*--.*|^\s*(?:help|whatis)\s*\(\s*\[(=*)\[(?s:.*?)\]\1\]",
    r"""\b(?:setenv|pushenv|(?:prepend|append|remove)_path)\s*[({]\s*["'](\w+)["']\s*,""",
)
_TCL = _Language(
    r"(?m)^\s*(?:#|module-whatis).*"
    r"|\bputs\s+(?:stderr\s+)?(?:\{(?:[^{}]|\{[^{}]*\})*\}|\"(?:[^\"\\]|\\(?s:.))*\")",
    r"(?m)(?:^|[{;])[ \t]*(?:setenv|pushenv|(?:prepend|append|remove)-path)"
    r"(?:\s+(?:-d|--delim)\s+(?:\{.*?\}|\".*?\"|\S+)|\s+--\S+)*\s+(\w+)\s",
)
_SHELL = _Language(
    r"(?m)(?:^|\s)#.*|<<-?\s*['\"]?(\w+)(?s:.*?)^\s*\1$"
    r"|\b(?:echo|printf)\b(?:\"[^\"]*\"|'[^']*'|[^\n;&|)#])*",
    # The last is how conda's compilers list theirs: "CFLAGS,-O2".
    r'(?m)(?:^|[\s;])(\w+)\+?=|\bexport\s+(\w+)|"(\w+),',
)
_JSON = _Language("", r'"(\w+)"\s*:')
_CONDAS_FILES = {
    "etc/conda/activate.d/*.sh": _SHELL,
    "etc/conda/env_vars.d/*": _JSON,
    "conda-meta/state": _JSON,
}


def names_set(say: Callable[[str], None]) -> set[str]:
    names = set(_shown_by_modules(say))
    for file, language in _files():
        with contextlib.suppress(OSError):
            names.update(language.names_set_in(file.read_text(errors="replace")))
    return names


def _files() -> Iterator[tuple[Path, _Language]]:
    for name in filter(None, os.environ.get("_LMFILES_", "").split(":")):
        yield Path(name), _LUA if name.endswith(".lua") else _TCL
    if prefix := os.environ.get("CONDA_PREFIX"):
        for pattern, language in _CONDAS_FILES.items():
            yield from ((file, language) for file in Path(prefix).glob(pattern))


def _shown_by_modules(say: Callable[[str], None]) -> Iterator[str]:
    """A module may compute a variable's name, or take it from a script that it runs."""
    lmod, loaded = os.environ.get("LMOD_CMD"), os.environ.get("LOADEDMODULES")
    if not (loaded and (program := lmod or os.environ.get("MODULES_CMD"))):
        return
    command = [program, "sh", "show", *loaded.split(":")]
    plain, text, has_failed = os.environ | {"MODULES_COLOR": "never"}, "", True
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        shown = subprocess.run(
            command, input=b"", capture_output=True, timeout=_MODULE_SECONDS, env=plain
        )
        text, has_failed = shown.stderr.decode(errors="replace"), bool(shown.returncode)
    if has_failed:
        say("warning: `module show` has failed. Give what the hosts then lack with --export.")
    yield from (_LUA if lmod else _TCL).names_set_in(text)
