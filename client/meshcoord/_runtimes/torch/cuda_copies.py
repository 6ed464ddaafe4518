"""Copying tensors from a GPU straight into a snapshot's buffer, which is pinned for that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from meshcoord._snapshots.values.memory_copies import address_of

_PORTABLE = 1
_WORD_BYTES, _ROW_WORDS = 8, 1024

# For each buffer's address, whether the driver agreed to pin it.
_pinned: dict[int, bool] = {}


@contextlib.contextmanager
def copying(pairs: Sequence[tuple[Any, Any]], buffer: memoryview) -> Iterator[None]:
    """Copy each tensor on a stream of our own, after the work that is queued for it."""
    streams = {device: _stream(device) for device in {source.device for source, _ in pairs}}
    try:
        for device, stream in streams.items():
            _pin(buffer, device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                for source, destination in pairs:
                    if source.device == device:
                        destination.copy_(source, non_blocking=True)
        yield
    finally:
        for stream in streams.values():
            stream.synchronize()


def unpin(buffer: memoryview) -> None:
    if _pinned.pop(address := address_of(buffer), False):
        torch.cuda.cudart().cudaHostUnregister(address)


def sums(data: Any) -> Any:
    """A small stand-in for a tensor of bytes: the sums of its words by row and by column.

    Two tensors get the same only if their differences cancel out in every row and every column.
    """
    if data.storage_offset() % _WORD_BYTES:
        data = data.clone()
    in_rows = len(data) - len(data) % (_WORD_BYTES * _ROW_WORDS)
    words = data[:in_rows].view(torch.int64).view(-1, _ROW_WORDS)
    return torch.cat([words.sum(0), words.sum(1), data[in_rows:].long()])


@cache
def _stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


def _pin(buffer: memoryview, device: Any) -> None:
    if (address := address_of(buffer)) in _pinned:
        return
    with torch.cuda.device(device):
        error = torch.cuda.cudart().cudaHostRegister(address, len(buffer), _PORTABLE)
        _pinned[address] = int(error) == 0
        if not _pinned[address]:
            # Copies still work, more slowly. But the next kernel's launch would report this error.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
