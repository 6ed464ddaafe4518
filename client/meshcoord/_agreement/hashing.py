"""Any plain value as a hash for each of its keys, equal in every process for equal values."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import hashlib
import os
import sys
import types
import uuid
from collections.abc import Mapping, Sequence, Set
from typing import Any

from meshcoord_protocol.errors import UsageError

_SHOWN_WHOLE = (
    *(int, float, complex, str, bytes, bytearray, types.NoneType, range, slice, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
)
_KNOWN_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType)
_DEEPEST = 64


def key_hashes(value: Any, depth: int = _DEEPEST) -> dict[str, str]:
    """A hash for each path, such as `optimizer.betas[0]`. All below `depth` is one key."""
    hashes: dict[str, str] = {}

    def walk(value: Any, path: str, level: int) -> None:
        parts = _parts(value, path, level)
        if parts and level < depth:
            for step, part in parts.items():
                walk(part, path + step, level + 1)
        else:
            hashes[path.removeprefix(".")] = digest(value, path, level)

    walk(value, "", 0)
    return hashes


def digest(value: Any, path: str = "", level: int = 0) -> str:
    if (parts := _parts(value, path, level)) is not None:
        kind = "sequence" if isinstance(value, Sequence) else "mapping"
        pairs = sorted((step, digest(part, path + step, level + 1)) for step, part in parts.items())
        content = f"{kind} {pairs}".encode(errors="backslashreplace")
    else:
        try:
            content = _leaf(value, path, level)
        except (RuntimeError, TypeError, ValueError) as error:  # Such as an array that spans hosts.
            raise UsageError(
                f"can't compare {path.removeprefix('.') or 'the value'}: {error}"
            ) from error
    return hashlib.sha256(content).hexdigest()[:16]


def _parts(value: Any, path: str, level: int) -> dict[str, Any] | None:
    """What a container holds, by the step that leads there. None for anything else."""
    if level > _DEEPEST:
        raise UsageError(f"{path[:60]}... is nested too deeply to compare, or contains itself.")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return {_step(key, path, level): part for key, part in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, _SHOWN_WHOLE):
        return {f"[{index}]": part for index, part in enumerate(value)}
    return None


def _step(key: Any, path: str, level: int) -> str:
    if type(key) is str and key.isidentifier():
        return f".{key}"
    return f"[{key!r}]" if type(key) in (str, int) else f"[#{digest(key, path, level + 1)}]"


def _leaf(value: Any, path: str, level: int) -> bytes:
    numpy, torch, jax = map(sys.modules.get, ("numpy", "torch", "jax"))
    if numpy and isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, enum.Enum):
        text = f"{type(value).__qualname__}.{value.name}"
    elif isinstance(value, _SHOWN_WHOLE):
        text = repr(value)
    elif isinstance(value, Set):
        text = f"set {sorted(digest(member, path, level + 1) for member in value)}"
    elif isinstance(value, os.PathLike):
        text = repr(os.fspath(value))
    elif isinstance(value, _KNOWN_BY_NAME) and "<" not in value.__qualname__:  # Not a lambda.
        text = f"{value.__module__}.{value.__qualname__}"
    elif torch and isinstance(value, torch.Tensor):
        whole = (
            (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().to_dense()
        )
        # A copy is laid out plainly, and going by bytes works for bfloat16 too.
        flat = torch.empty(whole.numel(), dtype=whole.dtype, device="cpu").copy_(whole.reshape(-1))
        data: bytes = flat.view(torch.uint8).numpy().tobytes()
        return f"{whole.dtype} {tuple(whole.shape)} ".encode() + data
    elif (
        jax
        and isinstance(value, jax.Array)
        and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    ):
        return b"key " + _leaf(jax.random.key_data(value), path, level)
    elif numpy and hasattr(value, "__array__"):
        array = numpy.asarray(value)
        if not array.dtype.hasobject:
            return f"{array.dtype} {array.shape} ".encode() + bytes(array.tobytes())
        text = digest(array.tolist(), path, level + 1)
    elif type(value).__name__.lower().endswith("dtype") or (
        torch and isinstance(value, torch.device)
    ):
        text = str(value)
    else:
        raise UsageError(
            f"can't compare {path.removeprefix('.') or 'the value'}, which is a "
            f"{type(value).__qualname__}. Give a dict, dataclass or namespace of plain values."
        )
    return text.encode(errors="backslashreplace")
