"""What a script imported the last time that it ran on this machine, in the user's cache folder.

The file holds names of modules and variables, and only digests of the variables' values. It is a
hint: without it, a spare has only the script's source to go by.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from meshcoord_agent.preload.command import Command
from meshcoord_agent.template.import_log import ImportRecord
from meshcoord_agent.template.imports.sources import Stamp, stamp

_MOST_FILES = 200


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def value_digests(records: Sequence[Sequence[ImportRecord]]) -> set[str]:
    """A digest of every variable that each local rank had set before any of its imports."""
    return {
        digest(local_rank, name, value)
        for local_rank, its in enumerate(records)
        for record in its
        for name, value in record["settings"].items()
    }


class Seen(NamedTuple):
    # Local rank 0's, with a digest in the place of each value. Empty if the command has changed.
    records: Sequence[ImportRecord] = ()
    values: frozenset[str] = frozenset()


class History:
    def __init__(self, command: Command) -> None:
        assert command.source
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        name = digest(sys.prefix, str(command.source.resolve()))
        self._file = Path(cache, "meshcoord", "imports-1", f"{name}.json")
        self._source = command.source
        self._arguments = command.arguments

    def stamp(self) -> Stamp:
        return stamp(str(self._file))

    def load(self) -> Seen:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            stored = json.loads(self._file.read_text())
            records = stored["records"] if stored["command"] == self._command() else []
            return Seen(list(map(_checked, records)), frozenset(stored["values"]))
        return Seen()

    def save(self, records: Sequence[Sequence[ImportRecord]]) -> None:
        with contextlib.suppress(OSError):
            hashed = [
                {**record, "settings": {n: digest(n, v) for n, v in record["settings"].items()}}
                for record in records[0]
            ]
            values = sorted(value_digests(records))
            text = json.dumps({"command": self._command(), "records": hashed, "values": values})
            # Thousands of hosts may share the folder, and mostly have the same to say.
            if not self._file.exists() or self._file.read_bytes() != text.encode():
                self._write(text)

    def _write(self, text: str) -> None:
        folder = self._file.parent
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (draft := folder / f"{secrets.token_hex(8)}.part").write_text(text)
        draft.replace(self._file)
        for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_FILES]:
            old.unlink()

    def _command(self) -> str:
        return digest(self._source.read_bytes().hex(), self._arguments)


def _checked(stored: Any) -> ImportRecord:
    return {
        "module": str(stored["module"]),
        "within": str(stored["within"]),
        "settings": {str(name): str(value) for name, value in stored["settings"].items()},
        "set_by_imports": list(map(str, stored["set_by_imports"])),
        "changed": list(map(str, stored["changed"])),
        "path": {str(entry): int(position) for entry, position in stored["path"].items()},
    }
