"""Shardings, recorded once and then imposed."""

from __future__ import annotations

import base64
import json
import os
import warnings
import zlib
from pathlib import Path
from typing import Any, Protocol

from meshcoord._agreement.agreement import UNDECIDED, Agreement
from meshcoord._agreement.hashing import digest
from meshcoord_protocol.errors import ShardingMismatch, UsageError

FORMAT_VERSION = 1

# By tensor: {"shape": [...], "sharding": whatever its runtime writes}.
Pins = dict[str, Any]


class Shardings(Protocol):
    """One runtime's way with tensors."""

    def tensors(self, state: Any) -> dict[str, Any]:
        """The tensors in a model or a tree, by name."""

    def read(self, tensor: Any) -> Any:
        """A tensor's sharding as JSON, or None if it has none yet."""

    def impose(self, name: str, tensor: Any, sharding: Any) -> Any:
        """The tensor with that sharding: itself, or a new one."""

    def rebuild(self, state: Any, tensors: dict[str, Any]) -> Any: ...


def pin(state: Any, shardings: Shardings, agreement: Agreement, key: str, path: Path | None) -> Any:
    """Decided values never change, so pins that are recorded later go into further ones."""
    tensors = shardings.tensors(state)
    if not tensors:
        raise UsageError(f"pin_sharding() found no tensor in this {type(state).__name__}.")
    pins: Pins = {}
    parts = 0
    while (part := agreement.recall(name := f"pins {digest(key)} {parts}")) is not UNDECIDED:
        pins, parts = pins | _unpack(part), parts + 1

    def record() -> str:
        saved = _read_file(path) if path else {}
        current = {
            label: {"shape": list(tensor.shape), "sharding": sharding}
            for label, tensor in tensors.items()
            if (sharding := shardings.read(tensor)) is not None
        }
        earlier = saved.get(key, {}) | pins
        if earlier and not earlier.keys() & tensors.keys():
            warnings.warn(
                f"no tensor has a name that is pinned: these have names like {min(tensors)}, and "
                f"the pins like {min(earlier)}. A wrapper, such as torch.compile, adds a prefix.",
                stacklevel=2,
            )
        merged = current | earlier
        if path and merged != saved.get(key, {}):
            _write_file(path, saved | {key: merged})
        return _pack({label: entry for label, entry in merged.items() if label not in pins})

    pins |= _unpack(agreement.from_rank_zero(name, record, keep=bool))
    pinned = {label: tensor for label, tensor in tensors.items() if label in pins}
    for label, tensor in pinned.items():
        if list(tensor.shape) != pins[label]["shape"]:
            raise ShardingMismatch(
                f"{label} has shape {list(tensor.shape)}, but was pinned with "
                f"{pins[label]['shape']}. For another model, use another name= or path=."
            )
    # Moving an array that spans processes is a collective, so all must start from the same place.
    spanning = {
        n: shardings.read(t)
        for n, t in pinned.items()
        if not getattr(t, "is_fully_addressable", True)
    }
    agreement.agree("shardings before pinning", spanning)
    imposed = {n: shardings.impose(n, tensor, pins[n]["sharding"]) for n, tensor in pinned.items()}
    return shardings.rebuild(state, tensors | imposed)


def _pack(pins: Pins) -> str:
    """A large model has many tensors and few shardings, and a decided value only 1 MiB."""
    by_pin: dict[str, list[str]] = {}
    for name, entry in pins.items():
        by_pin.setdefault(json.dumps(entry), []).append(name)
    return base64.b85encode(zlib.compress(json.dumps(by_pin).encode())).decode() if pins else ""


def _unpack(packed: str) -> Pins:
    by_pin = json.loads(zlib.decompress(base64.b85decode(packed))) if packed else {}
    return {
        name: entry
        for text, names in by_pin.items()
        for entry in [json.loads(text)]
        for name in names
    }


def _read_file(path: Path) -> dict[str, Pins]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if content["format"] > FORMAT_VERSION:
            raise UsageError(
                f"{path} has format {content['format']}; this meshcoord reads {FORMAT_VERSION}."
            )
        return {
            key: {
                name: {"shape": pin["shape"], "sharding": pin["sharding"]}
                for name, pin in pins.items()
            }
            for key, pins in content["pins"].items()
        }
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UsageError(
            f"{path} is not a file of pinned shardings. Move it, or use another path."
        ) from None


def _write_file(path: Path, pins: dict[str, Pins]) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w") as file:
            json.dump({"format": FORMAT_VERSION, "pins": pins}, file, indent=1, sort_keys=True)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror}.") from None
