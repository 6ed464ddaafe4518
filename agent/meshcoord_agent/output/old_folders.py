"""Removes the temporary folders that earlier jobs have left for their user to read."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_MOST_KEPT = 10
# A younger one may be of a job that has many agents on this machine.
_YOUNG_SECONDS = 600


def make_in_place_of_oldest(
    prefix: str, is_in_use: Callable[[Path], bool] = lambda _: False
) -> Path:
    """A new temporary folder. Of this user's others with that prefix, only the newest stay."""
    made, earlier = Path(tempfile.mkdtemp(prefix=prefix)), []
    for folder in made.parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            if folder != made and status.st_uid == os.geteuid() and not is_in_use(folder):
                earlier.append((status.st_mtime, folder))
    for changed, folder in sorted(earlier, reverse=True)[_MOST_KEPT - 1 :]:
        if time.time() - changed > _YOUNG_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)
    return made
