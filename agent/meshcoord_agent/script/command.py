"""What the workers run. It is checked before we join, so that a typo never starts a job."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from meshcoord_agent.script.find_module import find_module
from meshcoord_protocol.errors import UsageError

_MOST_SCRIPT_BYTES = 2**24


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    # A short name for it, such as "train".
    name: str
    # The Python file that runs as __main__, if there is one.
    source: Path | None = None
    # Its name, if it is run with -m.
    module: str | None = None

    @property
    def may_be_shell(self) -> bool:
        return not Path(self.argv[0]).name.startswith("python")

    @property
    def arguments(self) -> tuple[str, ...]:
        """The arguments that follow the script's name."""
        if self.argv[:2] != (sys.executable, "-u"):
            return self.argv[1:]
        return self.argv[4:] if self.module else self.argv[3:]

    @property
    def file(self) -> Path | str | None:
        """The script, or else the program."""
        return self.source or shutil.which(self.argv[0])

    def contents(self) -> bytes | None:
        """As much of that file as tells it from another. None if it can't be read."""
        try:
            with open(self.file or "", "rb") as opened:
                return opened.read(_MOST_SCRIPT_BYTES)
        except OSError:
            return None

    @property
    def home(self) -> Path:
        """The folder that Python puts first on sys.path."""
        return self.source.resolve().parent if self.source and not self.module else Path.cwd()


def script(path: str, arguments: Sequence[str]) -> Command:
    file = Path(path)
    try:
        if is_source := file.is_file():
            with file.open("rb") as opened:
                first_line = opened.readline(200)
            if file.suffix == ".sh" or (first_line.startswith(b"#!") and _is_shell(first_line)):
                raise UsageError(f"{path} is a shell script. Run it with --no-python.")
        elif file.is_dir() and not (file / "__main__.py").exists():
            raise UsageError(f"{path!r} is a folder, not a script.")
        else:
            file.stat()
    except OSError as error:
        hint = "\nTo run a program, add --no-python." if shutil.which(path) else ""
        raise UsageError(f"can't open the script {path}: {error.strerror}.{hint}") from None
    argv = (sys.executable, "-u", path, *arguments)
    return Command(argv, file.stem, source=file if is_source else None)


def module(name: str, arguments: Sequence[str]) -> Command:
    spec = find_module(name, Path.cwd())
    if spec and spec.submodule_search_locations is not None:
        if not (spec := find_module(f"{name}.__main__", Path.cwd())):
            raise UsageError(f"{name} is a package with no __main__, so it can't be run.")
    elif not spec:
        hint = " Leave out -m to run a file." if name.endswith(".py") else ""
        raise UsageError(f"there is no module named {name}.{hint}")
    source = Path(spec.origin) if spec.origin and spec.has_location else None
    return Command((sys.executable, "-u", "-m", name, *arguments), name, source, module=spec.name)


def program(name: str, arguments: Sequence[str]) -> Command:
    if not shutil.which(name):
        if not os.path.isfile(name):
            raise UsageError(f"there is no program {name}.")
        fix = f"Write ./{name}." if os.access(name, os.X_OK) else f"Use chmod +x {name}."
        raise UsageError(f"{name} can't be run as it is. {fix}")
    return Command((name, *arguments), Path(name).stem)


def _is_shell(shebang: bytes) -> bool:
    return any(word.rpartition(b"/")[2] in (b"sh", b"bash", b"zsh") for word in shebang.split())
