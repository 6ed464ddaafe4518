"""Writing a rank's flattened state into a buffer of its agent's."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from xxhash import xxh3_64_intdigest

from meshcoord._agent_link import AgentLink
from meshcoord._agent_requests import Requests
from meshcoord._snapshots.flattening import Flattened, Piece
from meshcoord._snapshots.mappings import Mappings
from meshcoord._snapshots.values.arrays import lengths, library
from meshcoord._snapshots.values.containers import name_of
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.snapshots import (
    Commit,
    Reserve,
    Reserved,
    Share,
    Shared,
    Skip,
    Turn,
    starts_of,
)
from meshcoord_protocol.text import byte_size

# Smaller pieces aren't worth sharing. They are also the likeliest to be equal by chance.
_LEAST_SHARED_BYTES = 2**16

# Given each piece's copy by its number: whether the snapshot may be kept.
Check = Callable[[dict[int, memoryview]], bool]


class Writer:
    def __init__(
        self, agent: AgentLink, has_neighbours: bool, for_disk: bool, warn: Callable[[str], None]
    ) -> None:
        """`has_neighbours` is whether this host has other ranks."""
        self._local_rank, self._agent = agent.local_rank, Requests(agent)
        self._has_neighbours, self._for_disk = has_neighbours, for_disk
        self._mappings = Mappings(agent, warn)
        self._warn, self._has_warned = warn, False
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self._turn = Turn(int.from_bytes(os.urandom(8), "big"), 0)
        self._unshared: set[int] = set()

    def next_turn(self) -> None:
        self._turn = replace(self._turn, count=self._turn.count + 1)

    def write(
        self,
        step: int,
        state: Flattened,
        header: dict[str, Any],
        can_wait: bool = False,
        check: Check | None = None,
    ) -> bool:
        """False if the agent had no buffer for it. If it `can_wait`, it may have one later."""
        with self._sparing_training():
            return self._write(step, state, header, can_wait, check)
        return True

    def skip(self, step: int, reason: str) -> None:
        with self._sparing_training():
            self._agent.ask(Skip(step, self._turn, reason))

    def close(self) -> None:
        self._mappings.close()
        self._agent.close()

    @contextlib.contextmanager
    def _sparing_training(self) -> Iterator[None]:
        """Trouble with the agent costs this snapshot, and never the training."""
        try:
            yield
        except (Unavailable, OSError) as error:
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"skipping snapshots, since {str(error).rstrip('.')}. Training goes on.")

    def _write(
        self,
        step: int,
        state: Flattened,
        header: dict[str, Any],
        can_wait: bool,
        check: Check | None,
    ) -> bool:
        pieces = list(state.pieces.values())
        keys, writers = self._share(step, pieces, can_wait)
        ours = [piece for piece in pieces if piece.number not in writers]
        sizes = [piece.shard.size for piece in ours]
        starts = dict(zip((piece.number for piece in ours), starts_of(sizes), strict=False))
        places = [
            {"size": p.shard.size, "key": keys.get(p.number)}
            | ({"start": starts[p.number]} if p.number in starts else {"writer": writers[p.number]})
            for p in pieces
        ]
        if self._for_disk:
            header = header | {"tensors": list(map(_for_safetensors, ours))}
        index = json.dumps({**header, "entries": state.entries, "places": places}).encode()

        number = self._reserve(Reserve(step, self._turn, (*sizes, len(index)), can_wait))
        with self._mappings.writing(number) as mapping:
            if not mapping:
                return False
            view = mapping.view
            copies = {p.number: view[starts[p.number] :][: p.shard.size] for p in ours}
            for name, some in _by_library(ours).items():
                library(name).write([(p.shard.data, copies[p.number]) for p in some], mapping)
            view[starts_of(sizes)[-1] :][: len(index)] = index
        if failure := _failed_collective():
            self._agent.ask(Skip(step, self._turn, f"a collective has failed with {failure}"))
        elif not check or check(copies):
            self._agent.ask(Commit(self._turn))
        return True

    def _share(
        self, step: int, pieces: Sequence[Piece], can_wait: bool
    ) -> tuple[dict[int, int], dict[int, int]]:
        """By piece: the keys of those that we offered, and which other local ranks write some."""
        keys = {
            piece.number: xxh3_64_intdigest(
                repr((piece.path, piece.shard.box, piece.array.dtype)).encode()
            )
            for piece in (pieces if self._has_neighbours else ())
            if piece.array.may_be_replicated and piece.shard.size >= _LEAST_SHARED_BYTES
        }
        offered = [pieces[number] for number, key in keys.items() if key not in self._unshared]
        if not offered:
            return keys, {}
        fingerprints: dict[int, int] = {}
        for name, some in _by_library(offered).items():
            found = library(name).fingerprints([piece.shard.data for piece in some])
            fingerprints |= zip((piece.number for piece in some), found, strict=True)
        numbers = list(fingerprints)
        shared = self._agent.ask(
            Share(
                step,
                self._turn,
                tuple(keys[number] for number in numbers),
                tuple(fingerprints.values()),
                tuple(pieces[number].shard.size for number in numbers),
                can_wait,
            )
        )
        assert isinstance(shared, Shared)
        self._unshared.update(shared.unshared)
        writers = zip(numbers, shared.writers, strict=True)
        return keys, {number: rank for number, rank in writers if rank != self._local_rank}

    def _reserve(self, request: Reserve) -> int:
        """Returns the buffer's number. It is mapped, if it can be."""
        with self._agent.asking(request) as (reserved, fd):
            assert isinstance(reserved, Reserved)
            self._mappings.keep_only(reserved.buffers)
            if fd is not None:
                try:
                    self._mappings.add(reserved.buffer, fd)
                except OSError as error:
                    size = byte_size(os.fstat(fd).st_size)
                    why = f"this worker can't map {size} more ({error.strerror}; see `ulimit -v`)"
                    self._agent.ask(Skip(request.step, self._turn, why))
        return reserved.buffer


def _for_safetensors(piece: Piece) -> tuple[str, str, tuple[int, ...], int]:
    """Its name, dtype, shape and size. A shard's name ends with its place, as in `[0:4,0:8]`."""
    name = name_of(piece.path if piece.path[0] == "state" else ("", *piece.path))
    if (shape := lengths(piece.shard.box)) != piece.array.shape:
        name += f"[{','.join(f'{start}:{start + length}' for start, length in piece.shard.box)}]"
    return name, piece.array.dtype, shape, piece.shard.size


def _failed_collective() -> str:
    if "torch" not in sys.modules:
        return ""
    return str(import_module("meshcoord._snapshots.torch.collectives").failure())


def _by_library(pieces: Sequence[Piece]) -> dict[str, list[Piece]]:
    grouped = defaultdict(list)
    for piece in pieces:
        grouped[piece.array.library].append(piece)
    return grouped
