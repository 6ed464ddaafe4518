"""The folder as a whole: what a launch may resume, and what a new snapshot replaces.

Every method blocks on the file system, and may raise OSError.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from meshcoord_agent.config.snapshot_dir import Launch, SnapshotDir
from meshcoord_agent.snapshots.disk.claim import Claim
from meshcoord_agent.snapshots.disk.threads import Progress
from meshcoord_common import private_files
from meshcoord_common import snapshot_files as files
from meshcoord_common.snapshot_files import Damaged, FolderManifest, SavedFolder
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.snapshots import EARLIER_RUN, OnDisk, PartId, SnapshotId
from meshcoord_protocol.text import listed

_KEPT = 2
_LAUNCHES, _ASIDE = "launches.json", "set-aside"
# The names of all that is no snapshot yet, or none any more, begin with this.
_SCRATCH = ".scratch-"
_AFRESH = "To start afresh, give --discard-snapshots, which moves them aside."


class Folder:
    def __init__(self, settings: SnapshotDir, run_id: str, job: str) -> None:
        self.path, self.launch = settings.path, settings.launch
        self.run_id, self.job = run_id, job
        self.claim = Claim(self.path, run_id, job)
        # Those that this run has found damaged, or of no use, and restored an older one.
        self.passed_over: set[SnapshotId] = set()
        self.is_open = False
        self._discards = settings.discards

    def open(self, progress: Progress) -> list[str]:
        """Make it ours, and return what the user should know. Raises UsageError if it can't be."""
        private_files.make_folder(self.path)
        if not self._discards:
            self._review()  # A launch that is refused mustn't take it from a run that is only slow.
        try:
            self.claim.take(progress)
        except UsageError as in_use:
            raise UsageError(f"{in_use}.\nGive each job a --snapshot-dir of its own.") from None
        if not self._discards:
            return self._review()
        found, broken = files.scan(self.path)
        earlier = [each.path for each in found if each.manifest.run_id != self.run_id]
        self._set_aside([*earlier, *broken])
        if len(earlier) < len(found):
            return [
                "warning: this host joins a run that is under way, whose snapshots stay. To start "
                f"that afresh, use `coordinator restart {self.job} --discard-snapshots`."
            ]
        aside = self.path / _ASIDE
        return [f"starting afresh. Earlier snapshots are in {aside}"] if aside.exists() else []

    def resumable(self) -> dict[OnDisk, SavedFolder]:
        """The newest first."""
        unfinished = [each for each in files.scan(self.path)[0] if not each.has_succeeded]
        return {self._describe(each): each for each in unfinished[:_KEPT]}

    def scratch(self, name: str) -> Path:
        return self.path / f"{_SCRATCH}{self.run_id}-{name}"

    def publish(self, draft: Path, first: PartId, launches: Iterable[Launch]) -> None:
        """Make a snapshot of a draft whose parts are all there, unless a newer one has come."""
        self.claim.touch()
        found, _ = files.scan(self.path)
        if any(self._describe(each).first >= first for each in found):
            return
        sequence = 1 + max((each.manifest.sequence for each in found), default=0)
        manifest = FolderManifest(
            self.run_id,
            self.job,
            **asdict(first.snapshot),
            parts=first.hosts,
            sequence=sequence,
            time=time.time(),
        )
        files.write_checked(self.path / _LAUNCHES, list(map(asdict, launches)))
        files.write_checked(draft / files.MANIFEST, asdict(manifest))
        _sync(draft)
        draft.rename(self.path / manifest.name)
        _sync(self.path)

    def prune(self, progress: Progress) -> list[str]:
        """Keep the newest. Of the others, delete only those whose work has been gone beyond."""
        found, broken = files.scan(self.path)
        useless = [s for s in found if self._describe(s).first.snapshot in self.passed_over]
        spared = [*broken, *(each.path for each in useless)]
        for each in [each for each in found if each not in useless][_KEPT:]:
            if _follows(found[0].manifest, each.manifest):
                self.remove(each.path, progress)
            else:
                spared.append(each.path)
        self._set_aside(spared)
        names = listed([path.name for path in spared])
        moved = f"moved {names} to {self.path / _ASIDE}: damaged, or further on than this run is"
        return [moved] if spared else []

    def remove_scratch(self, progress: Progress, but: Path) -> None:
        for path in self.path.glob(f"{_SCRATCH}*"):
            if path != but:
                self.remove(path, progress)

    def remove(self, path: Path, progress: Progress) -> None:
        """It is renamed first, so that nobody reads, completes or publishes what is half gone."""
        with contextlib.suppress(OSError):
            gone = path.rename(self.scratch(secrets.token_hex(8)))
            for file in list(gone.iterdir()):
                file.unlink(missing_ok=True)
                progress.note()
            gone.rmdir()

    def discard(self, snapshots_from: int) -> None:
        self.claim.touch()
        found = files.scan(self.path)[0]
        self._set_aside(
            each.path
            for each in found
            if self._describe(each).first.snapshot.generation < snapshots_from
        )

    def mark_succeeded(self, reached: float) -> None:
        """An earlier run's work is finished only if ours has got as far, unlike a dry run."""
        self.claim.touch()
        for each in files.scan(self.path)[0]:
            if each.manifest.run_id == self.run_id or each.manifest.step <= reached:
                private_files.write(each.path / files.SUCCEEDED, "", is_lasting=True)

    def _describe(self, saved: SavedFolder) -> OnDisk:
        its = saved.manifest
        attempt = its.generation, its.attempt
        if its.run_id != self.run_id:
            attempt = EARLIER_RUN, its.sequence
        first = PartId(SnapshotId(*attempt, its.number, its.step), 0, its.parts)
        return OnDisk(first, os.fsencode(saved.path).decode(errors="replace"), its.time)

    def _review(self) -> list[str]:
        found, broken = files.scan(self.path)
        for error in broken.values():
            if not isinstance(error, Damaged):
                raise UsageError(f"{error}\n{_AFRESH}")
        notes = [f"warning: {error}, so that snapshot doesn't count" for error in broken.values()]
        earlier = [each for each in found if each.manifest.run_id != self.run_id]
        if unfinished := [each for each in earlier if not each.has_succeeded]:
            notes += self._check_launch()
        elif earlier and earlier == found:
            notes.append(f"starting afresh, since the last run in {self.path} has succeeded")
        return notes + [
            f"warning: step {older.manifest.step} is there too, from before a run that didn't "
            f"restore it. To resume from that one, move {unfinished[0].path} away."
            for older in unfinished[1:]
            if not _follows(unfinished[0].manifest, older.manifest)
        ]

    def _check_launch(self) -> list[str]:
        file = self.path / _LAUNCHES
        if not file.exists():
            return []
        try:
            theirs = [Launch(**each) for each in files.read_checked(file)]
            differences = [self.launch.difference_from(each) for each in theirs]
        except Damaged as error:
            differences = [f"can't be told: {error}"]
        if all(differences):
            raise UsageError(
                f"{self.path} has snapshots of unfinished work, whose {differences[0]}.\n"
                f"{_AFRESH} To resume from them all the same, delete {file}."
            )
        is_edited = all(each.contents != self.launch.contents for each in theirs)
        return [f"warning: {self.launch.script} has been edited since then"] if is_edited else []

    def _set_aside(self, paths: Iterable[Path]) -> None:
        for path in paths:
            private_files.make_folder(self.path / _ASIDE)
            with contextlib.suppress(FileNotFoundError):  # Another host was quicker.
                try:
                    path.rename(self.path / _ASIDE / path.name)
                except OSError:  # The user has copied it back from there.
                    path.rename(self.path / _ASIDE / f"{path.name}-{secrets.token_hex(4)}")


def _follows(new: FolderManifest, old: FolderManifest) -> bool:
    """Within one generation, steps may begin again, as with a second call of train()."""
    return new.step >= old.step or (new.run_id, new.generation) == (old.run_id, old.generation)


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Not every file system can.
            os.fsync(fd)
    finally:
        os.close(fd)
