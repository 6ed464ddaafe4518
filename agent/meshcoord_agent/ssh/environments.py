"""Which variables the loaded modules and conda's active environment have set.

Nothing is loaded or activated again to find out, since a site's scripts may do anything. What looks
like a setting may be help, or a branch that wasn't taken, and the value then the user's own secret.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

_MODULE_SECONDS = 60
_CONDAS_FILES = ("etc/conda/activate.d/*.sh", "etc/conda/env_vars.d/*", "conda-meta/state")
_SETTING = re.compile(
    r"""
    (?: setenv | pushenv | (?:prepend|append|remove)[-_]path )  # Lua and Tcl
        (?: \s+ (?:-d|--delim) \s+ \S+ | \s+ --\S+ )* \W+ (\w+)
    | \b (\w+) \+?= | \b export \s+ (\w+)                       # a shell
    | " (\w+) (?: , | "\s*: )                                   # conda's compilers, and JSON
    """,
    re.VERBOSE,
)
_WORD = re.compile(r"\w+")
_PLAIN_PATH = re.compile(r"[\w./~*+${}-]+")
# A bare word after a colon may be a password, and two slashes are a URL's.
_START_OF_PATH = re.compile(r"(~|\.{0,2})/(?!/)")


def names_set(say: Callable[[str], None]) -> tuple[set[str], set[str]]:
    """Those whose values are the environments' own, and those whose values may be the user's."""
    prefixes = _active_prefixes()
    text = "\n".join((*_files(prefixes), _shown_by_modules(say), *prefixes))
    named = {name for groups in _SETTING.findall(text) for name in groups if name in os.environ}
    words = set(_WORD.findall(text))
    own = {name for name in named if _is_no_secret(os.environ[name], words)}
    return own, named - own


def _is_no_secret(value: str, words: set[str]) -> bool:
    """Whether it is a list of paths, or is made of these words."""

    def is_written(part: str) -> bool:
        return not part or words.issuperset(_WORD.findall(part) or [part])

    are_paths = all(is_written(entry) or _is_path(entry) for entry in value.split(":"))
    # A random key may begin with a slash, but not with one of this machine's folders.
    is_here = any(map(os.path.isdir, re.findall(r"(?:^|:)(/[^/:]+)", value)))
    return (are_paths and is_here) or is_written(value)


def _is_path(entry: str) -> bool:
    """Whatever part of it doesn't exist here must be plain."""
    path = Path(entry)
    here = next((each for each in (path, *path.parents) if os.path.exists(each)), path.anchor)
    is_plain = bool(_PLAIN_PATH.fullmatch(str(path.relative_to(here))))
    return here == path or (is_plain and bool(_START_OF_PATH.match(entry)))


def _active_prefixes() -> list[str]:
    """Conda's active environment, and those that it is stacked on."""
    names, level = ["CONDA_PREFIX"], os.environ.get("CONDA_SHLVL", "")
    while level.isdecimal() and f"CONDA_STACKED_{level}" in os.environ:
        level = str(int(level) - 1)
        names.append(f"CONDA_PREFIX_{level}")
    return [prefix for name in names if (prefix := os.environ.get(name))]


def _files(prefixes: list[str]) -> Iterator[str]:
    files = [Path(name) for name in os.environ.get("_LMFILES_", "").split(":") if name]
    for prefix in prefixes:
        files += [
            Path(prefix, f) for each in _CONDAS_FILES for f in glob.glob(each, root_dir=prefix)
        ]
    for file in files:
        with contextlib.suppress(OSError):
            yield file.read_text(errors="replace")


def _shown_by_modules(say: Callable[[str], None]) -> str:
    """A module may compute a name or a value, or take it from a script that it runs."""
    program = os.environ.get("LMOD_CMD") or os.environ.get("MODULES_CMD")
    if not (program and (loaded := os.environ.get("LOADEDMODULES"))):
        return ""
    command = [program, "sh", "show", *loaded.split(":")]
    plain, text, has_failed = os.environ | {"MODULES_COLOR": "never"}, "", True
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        shown = subprocess.run(
            command, input=b"", capture_output=True, timeout=_MODULE_SECONDS, env=plain
        )
        text, has_failed = shown.stderr.decode(errors="replace"), bool(shown.returncode)
    if has_failed:
        say("warning: `module show` has failed. Give what the hosts then lack with --export.")
    return text
