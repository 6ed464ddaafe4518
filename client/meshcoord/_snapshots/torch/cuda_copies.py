"""Copying tensors from a GPU straight into a snapshot's buffer, which is pinned for that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from meshcoord._snapshots.mappings import Mapping
from meshcoord._snapshots.values.memory_copies import address_of

_PORTABLE = 1
_WORD_BYTES = 8
# Hashing takes three times this much of the GPU's memory.
_CHUNK_BYTES = 2**24
# SplitMix64's increment, and its shifts and multipliers, as signed numbers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


@contextlib.contextmanager
def copying(pairs: Sequence[tuple[Any, Any]], buffer: Mapping) -> Iterator[None]:
    """Copy each tensor on a stream of our own, after the work that is queued for it."""
    streams = {device: own_stream(device) for device in {source.device for source, _ in pairs}}
    try:
        for device, stream in streams.items():
            pin(buffer, device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                for source, destination in pairs:
                    if source.device == device:
                        destination.copy_(source, non_blocking=True)
        yield
    finally:
        for stream in streams.values():
            stream.synchronize()


def digest(data: Any) -> Any:
    """A small stand-in for a tensor of bytes, made where that is.

    Each word is mixed with its position before the words are summed. In a plain sum, differences
    could cancel out, as the sign bits of an even number of float64s do.
    """
    in_words = len(data) - len(data) % _WORD_BYTES
    sums = [data[in_words:].long()]
    for chunk in data[:in_words].split(_CHUNK_BYTES) if in_words else ():
        words = (chunk.clone() if chunk.storage_offset() % _WORD_BYTES else chunk).view(torch.int64)
        mixed = torch.arange(len(words), device=data.device).mul_(_INCREMENT).add_(words)
        for shift, multiplier in _ROUNDS:
            # torch shifts the sign in, so the mask takes it out again.
            mixed.bitwise_xor_((mixed >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(
                multiplier
            )
        sums.append(mixed.sum(0, keepdim=True))
    return torch.cat(sums)


@cache
def own_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


def pin(buffer: Mapping, device: Any) -> None:
    if buffer.unpin or buffer.why_unpinned:
        return
    address, runtime = address_of(buffer.view), torch.cuda.cudart()

    def unpin() -> None:
        with torch.cuda.device(device):
            runtime.cudaHostUnregister(address)

    with torch.cuda.device(device):
        if int(error := runtime.cudaHostRegister(address, len(buffer.view), _PORTABLE)) == 0:
            buffer.unpin = unpin
            return
        buffer.why_unpinned = runtime.cudaGetErrorString(error)
        # Copies still work, more slowly. But the next kernel's launch would report this error.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
