"""A part's tensors, and the safetensors file that is made of them without reading their bytes."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from meshcoord_agent.snapshots.disk.threads import Progress
from meshcoord_agent.snapshots.parts import Part
from meshcoord_common.private_files import FILE_MODE

_CHUNK_BYTES, _SYNC_BYTES = 2**24, 2**28
# safetensors' name for each, and those of torch, JAX and numpy. Any other is kept as bytes.
_DTYPES = {
    theirs: name
    for name, *all_theirs in (
        ("F64", "float64", "<f8"),
        ("I64", "int64", "<i8"),
        ("U64", "uint64", "<u8"),
        ("F32", "float32", "<f4"),
        ("I32", "int32", "<i4"),
        ("U32", "uint32", "<u4"),
        ("F16", "float16", "<f2"),
        ("BF16", "bfloat16"),
        ("I16", "int16", "<i2"),
        ("U16", "uint16", "<u2"),
        ("F8_E4M3", "float8_e4m3fn"),
        ("F8_E5M2", "float8_e5m2"),
        ("I8", "int8", "|i1"),
        ("BOOL", "bool", "|b1"),
        ("U8", "uint8", "|u1"),
    )
    for theirs in all_theirs
}
# The widest come first in a file, so that each is aligned with no gap before it.
_ORDER = list(dict.fromkeys(_DTYPES.values()))


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: list[int]
    # Where its bytes are.
    local_rank: int
    start: int
    size: int
    blocks: int
    # Equal for replicas, which have one name and the same bytes.
    digest: str


def read_index(part: Part, local_rank: int) -> str:
    blocks, buffer = part.blocks[local_rank], part.buffer(local_rank)
    data = os.pread(buffer.fd, blocks.sizes[-1], buffer.offset + blocks.starts[-2])
    part.buffer(local_rank)  # Unless it has been dropped meanwhile.
    return data.decode()


def tensors_in(part: Part, local_rank: int, index: str, names: dict[str, str]) -> Iterator[Tensor]:
    """In the buffer's order. `names` has the digest that goes with each name in this part."""
    blocks, first, described = part.blocks[local_rank], 0, json.loads(index)
    for name, dtype, shape, size in described["tensors"]:
        last, covered = first, 0
        while covered < size:
            last, covered = last + 1, covered + blocks.sizes[last]
        same = [name, dtype, shape, blocks.checksums[first:last]]
        digest = xxh3_128_hexdigest(json.dumps(same).encode())
        name = name.encode(errors="replace").decode()
        while names.setdefault(name, digest) != digest or name == "__metadata__":
            name += f"@rank{described['rank']}"
        dtype, shape = (_DTYPES[dtype], shape) if dtype in _DTYPES else ("U8", [size])
        yield Tensor(
            name, dtype, shape, local_rank, blocks.starts[first], size, last - first, digest
        )
        first = last


def write(file: Path, part: Part, tensors: Mapping[str, Tensor], progress: Progress) -> None:
    in_order = sorted(tensors.values(), key=lambda tensor: _ORDER.index(tensor.dtype))
    header, end = {}, 0
    for each in in_order:
        span = [end, end := end + each.size]
        header[each.name] = {"dtype": each.dtype, "shape": each.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    with open(file, "wb", opener=lambda path, flags: os.open(path, flags, FILE_MODE)) as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        opened.flush()
        fd, written, started, synced = opened.fileno(), 0, 0, 0
        for each in in_order:
            done = 0
            while done < each.size:
                progress.note()
                buffer, size = part.buffer(each.local_rank), min(_CHUNK_BYTES, each.size - done)
                sent = os.sendfile(fd, buffer.fd, buffer.offset + each.start + done, size)
                done, written = done + sent, written + sent
                if written - synced >= _SYNC_BYTES:
                    os.fdatasync(fd)
                    synced = written
                if written - started >= _CHUNK_BYTES:
                    _let_go_of_cache(fd)
                    started = written
        os.fsync(fd)
        _let_go_of_cache(fd)
    part.buffer(0)  # If it has been dropped, we may have read a newer snapshot's bytes.


def _let_go_of_cache(fd: int) -> None:
    """This starts the disk on what is new, and leaves the page cache to the training's data."""
    with contextlib.suppress(OSError):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
