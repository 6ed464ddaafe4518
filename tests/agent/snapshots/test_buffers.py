"""A buffer has the same bytes however they are reached, and takes only the memory asked for."""

import mmap
import os
import re
from pathlib import Path
from random import Random

import pytest
from xxhash import xxh3_64_intdigest

from meshcoord_agent.snapshots.buffers import Buffer, Extent, joined
from meshcoord_protocol.memory import huge_pages
from tests.agent.snapshots.support import blocks_of

MIB = 2**20


def taken(buffer):
    return os.fstat(buffer.fd).st_blocks * 512


@pytest.mark.parametrize("start", [0, 64, MIB + 64, 2 * MIB])
def test_an_extent_takes_its_own_pages_and_keeps_what_they_held(start):
    extent = Extent(buffer := Buffer(16 * MIB), start, 7 * MIB)
    os.pwrite(buffer.fd, b"before", 4 * MIB)
    extent.allocate()
    data = Random(start).randbytes(MIB + 1)
    extent.map()[-len(data) :] = data

    assert 7 * MIB <= taken(buffer) <= 7 * MIB + mmap.PAGESIZE
    assert os.pread(buffer.fd, 6, 4 * MIB) == b"before"
    assert os.pread(buffer.fd, len(data), start + 7 * MIB - len(data)) == data


def test_a_mapping_ends_with_its_view():
    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(f" {os.fstat(buffer.fd).st_ino} ")

    view = Extent(buffer := Buffer(MIB), 0, MIB).map()
    assert mappings() == 1
    del view
    assert mappings() == 0


def test_each_block_has_the_hash_of_its_bytes_and_one_changed_bit_is_found():
    buffer, data = Buffer(8 * MIB), Random(0).randbytes(8 * MIB)
    os.pwrite(buffer.fd, data, 0)
    blocks = blocks_of(buffer, [5 * MIB + 3, 10, 100])
    spans = zip(blocks.starts, blocks.sizes, strict=False)
    assert blocks.checksums == tuple(xxh3_64_intdigest(data[at : at + n]) for at, n in spans)
    assert buffer.damaged(blocks, range(4)) == []

    os.pwrite(buffer.fd, bytes([data[5 * MIB + 2] ^ 1]), 5 * MIB + 2)
    assert buffer.damaged(blocks, range(4)) == [1]


def test_neighbouring_extents_are_joined():
    apart = [Extent(None, 0, 10), Extent(None, 64, 36), Extent(None, MIB, 5)]
    assert joined(apart) == [Extent(None, 0, 100), Extent(None, MIB, 5)]


def kernel_gives_huge_pages():
    """Asked with private memory, which needs none of our code."""
    memory = mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE)
    memory.write(bytes(4 * MIB))
    try:
        memory.madvise(25)
    except OSError:
        return False
    return mmap.PAGESIZE == 4096


@pytest.mark.parametrize(("setting", "kib"), [("always [madvise] never", 6144), ("[never]", 0)])
def test_a_mapping_has_huge_pages_unless_they_are_turned_off(tmp_path, monkeypatch, setting, kib):
    shared = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    if not kernel_gives_huge_pages() or not re.search(r"\[(never|advise)", shared.read_text()):
        pytest.skip("this kernel gives shared memory no huge pages, or gives them unasked")
    (tmp_path / "enabled").write_text(setting)
    monkeypatch.setattr(huge_pages, "_SETTING", tmp_path / "enabled")
    (extent := Extent(Buffer(16 * MIB), MIB + 64, 7 * MIB)).allocate()

    view, inode = extent.map(), os.fstat(extent.buffer.fd).st_ino
    its = re.search(
        rf"(?s) {inode} +/memfd.*?PmdMapped: +(\d+)", Path("/proc/self/smaps").read_text()
    )
    assert (int(its[1]), len(view)) == (kib, 7 * MIB)
