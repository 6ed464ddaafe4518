"""Files and folders that only their owner can read. The umask is left alone, for the workers."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

FILE_MODE = 0o600


def make_folder(folder: Path) -> None:
    """Make it, and any parent that is missing. One that exists keeps its mode."""
    for each in [*reversed(folder.parents), folder]:
        if not each.is_dir():
            each.mkdir(mode=0o700, exist_ok=True)


def write(file: Path, text: str, is_lasting: bool = False) -> None:
    """One that `is_lasting` has reached the disk when this returns."""
    fd = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, FILE_MODE)
    with open(fd, "w", encoding="utf-8") as opened:
        opened.write(text)
        if is_lasting:
            opened.flush()
            os.fsync(fd)


def replace(file: Path, text: str, is_lasting: bool = False) -> None:
    """As `write`, but a reader finds the old text or the new, and never a part."""
    draft = file.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        write(draft, text, is_lasting)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
