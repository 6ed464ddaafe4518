"""`load_snapshot()`: a snapshot on disk as whole arrays, for a program with no agent."""

from __future__ import annotations

import ast
import contextlib
import json
import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from meshcoord._snapshots import resharding
from meshcoord._snapshots.reading import SavedPiece, SavedSnapshot
from meshcoord._snapshots.snapshot import Snapshot
from meshcoord._snapshots.source import SavedRank, Span
from meshcoord._snapshots.values import plain
from meshcoord._snapshots.values.arrays import Entry, library, volume, whole
from meshcoord._snapshots.values.stateful import Role
from meshcoord_common import snapshot_files as files
from meshcoord_common.snapshot_files import SavedFolder
from meshcoord_protocol.errors import Error, NotFound, UsageError

# Linux's, which Python names only from 3.13 on. A rank's buffer may be larger than our memory.
_MAP_NORESERVE = 0x4000
_Readers = dict[str, Callable[[], Any]]


def load_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    """Open the newest snapshot in a `--snapshot-dir`, or the one whose own folder this is.

    Its `state` maps names such as `model.layers.0.weight` to whole arrays and plain values, and
    `state["model"]` is such a mapping for all below that name. An array is read and verified each
    time that it is asked for. torch's come back as tensors on the CPU, and JAX's as numpy's arrays.
    It raises NotFound if there is no snapshot, and Error if a file is damaged.
    """
    with _explained():
        folder = _find(Path(path).expanduser())
        return Snapshot(folder.manifest.step, LazyState(_Contents(folder).readers()))


class LazyState(Mapping[str, Any]):
    def __init__(self, readers: _Readers) -> None:
        self._readers = readers
        # A model's state dict has no other ranks' buffers.
        self._listed = [
            n for n in readers if "@" not in n or n.rpartition("@rank")[0] not in readers
        ]

    def __getitem__(self, name: str) -> Any:
        if name in self._readers:
            with _explained():
                return self._readers[name]()
        prefix = f"{name}."
        below = {n[len(prefix) :]: r for n, r in self._readers.items() if n.startswith(prefix)}
        if not below:
            raise KeyError(name)
        return LazyState(below)

    def __contains__(self, name: object) -> bool:
        return name in self._readers or any(n.startswith(f"{name}.") for n in self._readers)

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)


class FolderSource:
    """A `SnapshotSource` that reads the files itself."""

    def __init__(self, folder: SavedFolder) -> None:
        self.hosts = folder.manifest.parts
        self._folder = folder

    def rank(self, host_rank: int, local_rank: int) -> SavedRank | None:
        if local_rank >= len(ranks := self._folder.ranks(host_rank)):
            return None
        its = ranks[local_rank]
        return SavedRank(host_rank, local_rank, len(ranks), its.blocks, json.loads(its.index))

    def read(self, rank: SavedRank, spans: Sequence[Span]) -> memoryview:
        memory = mmap.mmap(-1, rank.blocks.end, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        numbers = rank.blocks.covering(spans) - rank.blocks.covering(())
        for number, data in self._folder.read(rank.host_rank, rank.local_rank, numbers):
            start = rank.blocks.starts[number]
            memory[start : start + len(data)] = data
        return memoryview(memory)


class _Contents:
    def __init__(self, folder: SavedFolder) -> None:
        self._saved = SavedSnapshot(FolderSource(folder), 0, 0, {"rank": None})

    def readers(self) -> _Readers:
        found: dict[str, dict[SavedRank, Entry]] = defaultdict(dict)
        for rank in self._saved.all_ranks:
            for name, entry in _leaves(rank.index["entries"]):
                found[name][rank] = entry
        readers: _Readers = {}
        for name, entries in found.items():
            versions = self._versions(entries)
            is_buffer = all(e.get("is_owned") and e["role"] < Role.WEIGHT for e in entries.values())
            if len(set(versions.values())) > 1:
                readers |= {f"{name}@rank{rank}": read for rank, read in versions.items()}
                if not is_buffer:
                    continue
            readers[name] = versions[min(versions)]
        return readers

    def _versions(self, entries: dict[SavedRank, Entry]) -> dict[int, Callable[[], Any]]:
        """For each rank that had a value of its own, or was the first of a group that had one."""
        owners: dict[object, dict[SavedRank, Entry]] = defaultdict(dict)
        for rank, entry in entries.items():
            owners[rank if entry.get("group") is None else entry["group"]][rank] = entry
        distinct: dict[object, Callable[[], Any]] = {}
        versions = {}
        for its in owners.values():
            rank, entry = next(iter(its.items()))
            if entry["kind"] == "array":
                [pieces] = resharding.versions(self._saved, its)
                contents: object = frozenset((piece.box, piece.checksums) for piece in pieces)
                read = partial(self._array, entry, pieces)
            else:
                contents, read = repr(entry["value"]), partial(_plain, entry)
            versions[rank.index["rank"]] = distinct.setdefault(contents, read)
        return versions

    def _array(self, entry: Entry, pieces: list[SavedPiece]) -> Any:
        box = whole(entry["shape"])
        if sum(volume(piece.box) for piece in pieces) != volume(box):
            raise Error("only some of the ranks that shared this array had it in their state.")
        try:
            sources = {box: [self._saved.want(piece, box) for piece in pieces]}
            self._saved.fetch()
            kind, template = _template(entry)
            return library(kind).load(template, entry | {"details": {"scalar": False}}, sources)
        finally:
            self._saved.release()


def _find(path: Path) -> SavedFolder:
    if not path.is_dir():
        raise NotFound(f"there is no folder {path}.")
    found, broken = files.scan(path)
    if not (found or broken) and any(path.glob("part-*")):
        return SavedFolder(path)
    for error in broken.values():
        # It may have been the newest, and the caller would take an older step for that.
        other = f"\nTo load step {found[0].manifest.step}, give {found[0].path}." if found else ""
        raise (UsageError if isinstance(error, UsageError) else Error)(f"{error}{other}")
    if not found:
        raise NotFound(f"there is no snapshot in {path}.")
    return found[0]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except files.Damaged as error:
        advice = "To load an older snapshot, give its own folder."
        if not error.file.parent.exists():
            advice = "A newer snapshot may have replaced it. Call load_snapshot() again."
        raise Error(f"the snapshot can't be read: {error}. {advice}") from None


def _leaves(entries: dict[str, Entry]) -> Iterator[tuple[str, Entry]]:
    """The state's own. An optimizer's numbers give way to the names of its parameters."""
    paths = {key: _path(key) for key in entries}
    parameters = {
        (*paths[key], "state", str(number)): name
        for key, entry in entries.items()
        for number, name in enumerate(entry.get("object", {}).get("names", ()))
        if name
    }
    taken = set()
    for key, entry in entries.items():
        if (path := paths[key])[0] == "state" and "keys" not in entry:
            words = (parameters.get(path[: n + 1], path[n]) for n in range(1, len(path)))
            name = ".".join(words) or "state"
            yield key if name in taken else name, entry
            taken.add(name)


def _path(key: str) -> tuple[str, ...]:
    try:
        return tuple(map(str, ast.literal_eval(key)))
    except (ValueError, SyntaxError):  # It has a key such as an enum's member.
        return tuple(word.strip("'") for word in key[1:-1].split(", "))


def _plain(entry: Entry) -> Any:
    if "family" in entry:
        return (tuple if entry["kind"] == "tuple" else list)(entry["value"])
    try:
        return plain.decode(entry["value"])
    except Error:  # It is of one of the script's own enums.
        return entry["value"]


def _template(entry: Entry) -> tuple[str, Any]:
    """The library that loads it, and an array on the CPU to load it into."""
    if entry["library"] == "bytes":
        return "bytes", None
    if entry["library"] == "torch":
        torch = import_module("torch")
        return "torch", torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]))
    numpy = import_module("numpy")
    if entry["dtype"].isidentifier() and entry["dtype"] not in numpy.sctypeDict:
        import_module("ml_dtypes")  # It gives numpy such types as bfloat16.
    return "numpy", numpy.empty(entry["shape"], entry["dtype"])
