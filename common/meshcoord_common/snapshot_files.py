"""The files of a snapshot on disk, and how they are read. docs/snapshot-format.md is the contract.

Nothing is taken from a file until its checksum has been seen to hold.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from meshcoord_common import private_files
from meshcoord_protocol.errors import Error, UsageError
from meshcoord_protocol.snapshots import Blocks

FORMAT = 1
MANIFEST = "manifest.json"
# An empty file beside the manifest.
SUCCEEDED = "SUCCEEDED"
_FOLDER = re.compile(r"step--?[0-9]+-[0-9a-f]{8}")
# safetensors' own limit.
_MOST_HEADER_BYTES = 100_000_000


class Damaged(Error):
    """A file is missing, or isn't as it was written."""

    def __init__(self, file: Path, how: str = "is damaged") -> None:
        super().__init__(f"{file} {how}")
        self.file = file


@dataclass(frozen=True)
class FolderManifest:
    run_id: str
    job: str
    # The SnapshotId that it had in that run.
    generation: int
    attempt: int
    number: int
    step: int
    parts: int
    # The snapshots in one --snapshot-dir are counted in the order in which they were written.
    sequence: int
    time: float

    @property
    def name(self) -> str:
        return folder_name(self.run_id, self.generation, self.attempt, self.number, self.step)


@dataclass(frozen=True)
class RankIndex:
    """One rank's buffer. Its last block is `index`, and the others are its tensors' bytes."""

    index: str
    sizes: list[int]
    checksums: list[int]
    # In the buffer's order: the part whose file has it, its name there, and its number of blocks.
    tensors: list[tuple[int, str, int]]

    @property
    def blocks(self) -> Blocks:
        return Blocks(tuple(self.sizes), tuple(self.checksums))


def folder_name(run_id: str, generation: int, attempt: int, number: int, step: int) -> str:
    mark = xxh3_64_hexdigest(f"{run_id} {generation} {attempt} {number}".encode())
    return f"step-{step}-{mark[:8]}"


def part_file(folder: Path, part: int, suffix: str) -> Path:
    return folder / f"part-{part:05}.{suffix}"


def write_checked(file: Path, content: Any, is_lasting: bool = True) -> None:
    """Write JSON with our format's number and a checksum. No reader sees half of it."""
    text = json.dumps({"format": FORMAT, "checksum": _checksum(content), "content": content})
    private_files.replace(file, text, is_lasting)


def read_checked(file: Path) -> Any:
    """Raises Damaged or OSError, or UsageError if a later release has written it."""
    try:
        whole = json.loads(file.read_bytes())
        number, checksum, content = whole["format"], whole["checksum"], whole["content"]
        is_later = number > FORMAT
    except FileNotFoundError:
        raise Damaged(file, "is missing") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise Damaged(file) from None
    if is_later:
        raise UsageError(f"{file} has format {number}, and this meshcoord reads up to {FORMAT}.")
    if number != FORMAT or checksum != _checksum(content):
        raise Damaged(file)
    return content


def write_part_index(folder: Path, name: str, part: int, ranks: Iterable[RankIndex]) -> None:
    content = {"snapshot": name, "part": part, "ranks": list(map(asdict, ranks))}
    write_checked(part_file(folder, part, "json"), content)


class SavedFolder:
    """One snapshot. Whatever reads it raises Damaged or OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = FolderManifest(**read_checked(path / MANIFEST))
        self.has_succeeded = (path / SUCCEEDED).exists()
        self._ranks: dict[int, list[RankIndex]] = {}
        self._offsets: dict[int, dict[str, int]] = {}

    def ranks(self, part: int) -> list[RankIndex]:
        """By local rank."""
        if part not in self._ranks:
            content = read_checked(file := part_file(self.path, part, "json"))
            if (content["snapshot"], content["part"]) != (self.manifest.name, part):
                raise Damaged(file, "belongs elsewhere")
            self._ranks[part] = [RankIndex(**each) for each in content["ranks"]]
        return self._ranks[part]

    def read(
        self, part: int, local_rank: int, numbers: Iterable[int]
    ) -> Iterator[tuple[int, bytes]]:
        """These blocks of a rank's buffer, each with its number."""
        rank, wanted, first = self.ranks(part)[local_rank], set(numbers), 0
        for holder, name, blocks in rank.tensors:
            its, first = range(first, first + blocks), first + blocks
            if wanted.isdisjoint(its):
                continue
            offset = self._offset(holder, name)
            with self._open(holder) as fd:
                for number in its:
                    if number in wanted:
                        data = os.pread(fd, rank.sizes[number], offset)
                        if xxh3_64_intdigest(data) != rank.checksums[number]:
                            raise Damaged(part_file(self.path, holder, "safetensors"))
                        yield number, data
                    offset += rank.sizes[number]
        if first in wanted:
            yield first, rank.index.encode()

    def _offset(self, part: int, name: str) -> int:
        try:
            if part not in self._offsets:
                with self._open(part) as fd:
                    size = min(int.from_bytes(os.pread(fd, 8, 0), "little"), _MOST_HEADER_BYTES)
                    header, end = json.loads(os.pread(fd, size, 8)), os.fstat(fd).st_size
                starts = {key: 8 + size + each["data_offsets"][0] for key, each in header.items()}
                self._offsets[part] = {key: at for key, at in starts.items() if at in range(end)}
            return int(self._offsets[part][name])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Damaged(part_file(self.path, part, "safetensors")) from None

    @contextlib.contextmanager
    def _open(self, part: int) -> Iterator[int]:
        file = part_file(self.path, part, "safetensors")
        try:
            with open(file, "rb", buffering=0) as opened:
                yield opened.fileno()
        except FileNotFoundError:
            raise Damaged(file, "is missing") from None


def scan(directory: Path) -> tuple[list[SavedFolder], dict[Path, Error]]:
    """Its snapshots, the newest first, and what is wrong with each that can't be opened."""
    found, broken = [], dict[Path, Error]()
    for name in sorted(filter(_FOLDER.fullmatch, os.listdir(directory))):
        try:
            found.append(SavedFolder(directory / name))
        except Error as error:
            if (directory / name).exists():  # Or else a running job has just removed it.
                broken[directory / name] = error
    return sorted(found, key=lambda each: each.manifest.sequence, reverse=True), broken


def _checksum(content: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(content).encode())
