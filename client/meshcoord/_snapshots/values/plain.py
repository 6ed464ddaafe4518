"""Values that never change and hold no array, as JSON. They may be keys too."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, NamedTuple

from meshcoord._snapshots.values import classes

_SCALARS = frozenset({type(None), bool, int, float, str})


class NotPlain(ValueError):
    pass


class _Type(NamedTuple):
    module: str
    name: str
    # What to keep of a value, and how to make it again from its type and that.
    take: Callable[[Any], Any] = str
    make: Callable[[Any, Any], Any] = lambda kind, kept: kind(kept)


def _of_fields(module: str, name: str, fields: str) -> _Type:
    names = fields.split()
    return _Type(
        module, name, lambda v: tuple(getattr(v, n) for n in names), lambda kind, kept: kind(*kept)
    )


def _numpy_scalar(_: Any, kept: tuple[str, bytes]) -> Any:
    return sys.modules["numpy"].frombuffer(kept[1], kept[0])[0]


_TIME = "hour minute second microsecond tzinfo"
_TYPES = {
    f"{each.module}.{each.name}": each
    for each in (
        _Type("builtins", "bytes", bytes.hex, lambda _, kept: bytes.fromhex(kept)),
        _of_fields("builtins", "complex", "real imag"),
        _of_fields("builtins", "range", "start stop step"),
        _of_fields("builtins", "slice", "start stop step"),
        _of_fields("datetime", "date", "year month day"),
        _of_fields("datetime", "datetime", f"year month day {_TIME}"),
        _of_fields("datetime", "time", _TIME),
        _of_fields("datetime", "timedelta", "days seconds microseconds"),
        _Type("datetime", "timezone", lambda zone: zone.utcoffset(None)),
        _Type("decimal", "Decimal"),
        _Type("fractions", "Fraction"),
        _Type("pathlib", "PosixPath"),
        _Type("pathlib", "PurePosixPath"),
        _Type("uuid", "UUID"),
        _Type("torch", "Size", tuple),
        _Type("torch", "device"),
        *(
            _Type("torch", name, make=lambda _, kept: vars(sys.modules["torch"])[kept[6:]])
            for name in ("dtype", "layout", "memory_format", "qscheme")
        ),
    )
}
_NUMPYS = {
    "numpy.dtype": _Type("numpy", "dtype"),
    "numpy.generic": _Type("numpy", "generic", lambda v: (v.dtype.str, v.tobytes()), _numpy_scalar),
}


def is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS


def are_scalars(values: Iterable[Any]) -> bool:
    return _SCALARS.issuperset(map(type, values))


def encode(value: Any) -> Any:
    """Raises NotPlain."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is tuple:
        return list(map(encode, value))
    if isinstance(value, enum.Enum):
        member = value.value if isinstance(value, enum.Flag) else value.name
        return {"enum": classes.name_of(kind), "value": member}
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    if numpy := sys.modules.get("numpy"):
        name = next((n for n, t in _NUMPYS.items() if isinstance(value, vars(numpy)[t.name])), name)
    if not (known := _TYPES.get(name) or _NUMPYS.get(name)):
        raise NotPlain(kind.__qualname__)
    return {"type": name, "value": encode(known.take(value))}


def decode(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return tuple(map(decode, encoded))
    if not isinstance(encoded, dict):
        return encoded
    if name := encoded.get("enum"):
        kind = classes.find(name, lambda found: issubclass(found, enum.Enum))
        return kind(encoded["value"]) if issubclass(kind, enum.Flag) else kind[encoded["value"]]
    known = _TYPES.get(encoded["type"]) or _NUMPYS[encoded["type"]]
    return known.make(getattr(import_module(known.module), known.name), decode(encoded["value"]))
