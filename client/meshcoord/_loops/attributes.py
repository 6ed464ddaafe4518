"""What training changes in objects that have no state dict, such as a counter in a callback.

We look at the objects before the first step. A snapshot then has each attribute or item that has
changed since, and every array, generator and object with a state dict that they held then. What
hasn't changed stays as the new process makes it, as a file's handle or a port must.
"""

from __future__ import annotations

import contextlib
import io
import operator
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from numbers import Number
from types import NoneType, SimpleNamespace
from typing import Any

import torch
from torch.utils import data

from meshcoord._loops.overrides import Unsupported
from meshcoord._snapshots.flattening import Flattened
from meshcoord._snapshots.places import Place
from meshcoord._snapshots.torch.loader_processes import portable
from meshcoord._snapshots.values import plain
from meshcoord._snapshots.values.objects import is_scripts
from meshcoord._snapshots.values.stateful import Bookkeeping
from meshcoord._snapshots.values.walking import has_state_dict, leaves
from meshcoord_protocol.errors import UnsupportedState

# A larger container's items are watched, and not what they hold.
_DEEPEST, _MOST_ITEMS = 8, 4096
_TORCHS_OWN = frozenset(vars(torch.nn.Module())) - {"training"}
_DATA = (data.Dataset, data.DataLoader, data.Sampler)
_ABSENT: Any = object()


class _Owner:
    """An object, dict or sequence, and what it held at the start. A sequence is kept whole."""

    def __init__(
        self, value: Any, root: str, ignored: Collection[str] = (), only: tuple[type, ...] = ()
    ) -> None:
        """Given `only`, no attribute is watched but the public ones of those types."""
        self.value, self.root = value, root
        self.is_sequence = isinstance(value, list | set | deque)
        self._ignored, self._only = ignored, only
        self.start = {} if self.is_sequence else self.items()
        self.elements = list(value) if self.is_sequence else []
        # Once changed, always kept: the next start may be from a checkpoint with another value.
        self.changed: set[Hashable] = set()

    def items(self) -> dict[Any, Any]:
        value = self.value
        if isinstance(value, dict):
            return dict(dict.items(value))
        if self._only:
            public = ((k, v) for k, v in vars(value).items() if not k.startswith("_"))
            return {k: v for k, v in public if k == "training" or isinstance(v, self._only)}
        items = {key: each for key, each in vars(value).items() if key not in self._ignored}
        if isinstance(value, torch.nn.Module):
            items |= {key: value._buffers.get(key) for key in value._non_persistent_buffers_set}
        return items

    def changes(self) -> dict[Any, Any]:
        if self.is_sequence:
            if not _are_same(self.value, self.elements):
                self.changed.add(None)
            return {None: list(self.value)} if self.changed else {}
        now, start = self.items(), self.start
        if not (_are_same(now, start) and _are_same(now.values(), start.values())):
            self.changed.update(
                key
                for key in now.keys() | start.keys()
                if not _is_same(now.get(key, _ABSENT), start.get(key, _ABSENT))
            )
        if self._only:
            self.changed &= now.keys()
        return {key: now.get(key, _ABSENT) for key in self.changed}

    def set(self, key: Any, new: Any) -> None:
        value = self.value
        self.changed.add(key)
        if self.is_sequence:
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(new)
            return
        held = value if isinstance(value, dict) else vars(value)
        if isinstance(value, torch.nn.Module) and key in value._buffers:
            held = value._buffers
        if new is _ABSENT:
            held.pop(key, None)
        else:
            held[key] = new


class Attributes:
    def __init__(self, kept: Collection[Any]) -> None:
        """`kept` are the objects that the snapshot has anyway, such as the model."""
        # The objects with a state dict that the roots hold, and the generators.
        self.objects: dict[str, Any] = {}
        self._arrays: dict[str, Any] = {}
        self._owners: dict[str, _Owner] = {}
        # All that has been seen, so that a reference to it can be restored as one.
        self._named: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._parameters: dict[str, Any] = {}
        self._modules: list[tuple[Any, int]] = []
        self._with_own_state: set[str] = set()
        self._kept = {id(each) for each in kept}
        for module in (each for each in kept if isinstance(each, torch.nn.Module)):
            self._kept.update(map(id, module.modules()))
        self.books = Bookkeeping(self._state, self._load)

    def watch(self, roots: dict[str, Any], ignored: Collection[str] = ()) -> None:
        """`ignored` are the library's own attributes of these objects."""
        for name, root in roots.items():
            self._name(name, root)
            self._kept.add(id(root))
            if not isinstance(root, torch.nn.Module) and has_state_dict(root) and root.state_dict():
                self._with_own_state.add(name)
        for name, root in roots.items():
            self._look_into(name, _Owner(root, name, {*ignored, *_TORCHS_OWN}), depth=0)

    def watch_settings(self, name: str, root: Any) -> None:
        """Only its numbers, flags and text, since the rest may be a whole dataset."""
        self._owners[name] = _Owner(root, name, only=(Number, str, NoneType))

    def _name(self, name: str, value: Any) -> None:
        self._named[name], self._names[id(value)] = value, name

    def _visit(self, name: str, value: Any, root: str, depth: int) -> None:
        if plain.is_scalar(value) or id(value) in self._names or depth > _DEEPEST:
            return
        if isinstance(value, tuple):
            for index, each in enumerate(value[:_MOST_ITEMS]):
                self._visit(f"{name}[{index}]", each, root, depth + 1)
            return
        self._name(name, value)
        if _is_array(value):
            if not isinstance(value, torch.nn.Parameter):
                self._arrays[name] = value
        elif generator := portable(value):
            self.objects[name] = Bookkeeping(*generator)
        elif isinstance(value, torch.nn.Module):
            if id(value) not in self._kept and value.state_dict():
                self.objects[name] = value
                self._kept.update(map(id, value.modules()))
            is_known = any(
                is_scripts(base) or base.__module__.startswith("torchmetrics.")
                for base in type(value).__mro__
            )
            # A library's own flags may stand for things that it has done, and must do again.
            only = () if is_known else (float,)
            self._look_into(name, _Owner(value, root, _TORCHS_OWN, only), depth)
        elif isinstance(value, _DATA) or id(value) in self._kept:
            return
        elif isinstance(value, list | set | deque | dict) or _is_record(value):
            self._look_into(name, _Owner(value, root), depth)
        elif has_state_dict(value) and not hasattr(type(value), "__iter__"):
            self.objects[name] = value
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self._refuse(root, f"{name} is an iterator, whose place can't be kept")

    def _look_into(self, name: str, owner: _Owner, depth: int) -> None:
        self._owners[name], value = owner, owner.value
        if isinstance(value, torch.nn.Module):
            self._modules.append((value, _count_hooks(value)))
            for key, parameter in value.named_parameters(recurse=False):
                self._parameters[f"{name}.{key}"] = parameter
            for key, child in value.named_children():
                self._visit(f"{name}.{key}", child, owner.root, depth)
        elements = () if isinstance(value, set) else enumerate(owner.elements)
        if len(owner.start) + len(owner.elements) > _MOST_ITEMS:
            return
        for key, each in (*owner.start.items(), *elements):
            self._visit(f"{name}.{key}", each, owner.root, depth + 1)

    def _refuse(self, root: str, why: str) -> None:
        """An object with a state dict has said for itself what matters."""
        if root not in self._with_own_state:
            raise Unsupported(why)

    def _state(self) -> dict[str, Any]:
        for module, hooks in self._modules:
            if _count_hooks(module) != hooks:
                raise Unsupported(f"training has changed the hooks of {self._names[id(module)]}")
        changes, refused = {}, set()
        for name, owner in self._owners.items():
            for key, value in owner.changes().items():
                if (kept := self._as_kept(value, owner.is_sequence)) is not None:
                    changes[name, key] = kept
                    continue
                refused.add(owner.root)
                where = name if key is None else f"{name}.{key}"
                self._refuse(
                    owner.root,
                    f"training has put a {type(value).__name__} into {where}, which can't be kept. "
                    "Make that before training starts",
                )
        return {
            "changes": [
                (*place, *kept)
                for place, kept in changes.items()
                if self._owners[place[0]].root not in refused
            ],
            "arrays": dict(self._arrays),
            "frozen": [name for name, each in self._parameters.items() if not each.requires_grad],
        }

    def _as_kept(self, value: Any, is_sequence: bool) -> tuple[str, Any] | None:
        if value is _ABSENT:
            return "absent", None
        if id(value) in self._names:
            return "name", self._names[id(value)]
        if is_sequence and value and all(id(each) in self._names for each in value):
            return "names", [self._names[id(each)] for each in value]
        return ("value", value) if _can_be_made_again(value) else None

    def _load(self, state: dict[str, Any]) -> None:
        for name in state["arrays"].keys() & self._arrays.keys():
            _copy(state["arrays"][name], self._arrays[name])
        for name, key, how, kept in state["changes"]:
            if how == "name":
                kept = self._named.get(kept, _ABSENT)
            elif how == "names":
                kept = [self._named[each] for each in kept if each in self._named]
            elif how == "value":
                # One that was part of a graph would now look like a parameter.
                for tensor in (leaf for _, leaf in leaves(kept) if torch.is_tensor(leaf)):
                    tensor.requires_grad_(False)
            if name in self._owners:
                self._owners[name].set(key, _ABSENT if how == "absent" else kept)
        frozen = set(state["frozen"])
        for name, parameter in self._parameters.items():
            if parameter.requires_grad == (name in frozen):
                parameter.requires_grad_(name not in frozen)


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (plain.is_scalar(now) and type(now) is type(before) and now == before)


def _are_same(now: Collection[Any], before: Collection[Any]) -> bool:
    if len(now) != len(before):
        return False
    return all(map(operator.is_, now, before)) or all(map(_is_same, now, before))


def _is_array(value: Any) -> bool:
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return bool(value.flags.writeable and value.dtype.kind in "biufc")
    return isinstance(value, torch.Tensor) and not value.is_meta


def _is_record(value: Any) -> bool:
    kind = type(value)
    if not kind.__dictoffset__ or isinstance(value, type | Iterator) or has_state_dict(value):
        return False
    return kind in (Namespace, SimpleNamespace) or is_scripts(kind)


def _can_be_made_again(value: Any) -> bool:
    if plain.is_scalar(value):
        return True
    flattened = Flattened(value)
    with contextlib.suppress(UnsupportedState):
        needs_template = "needs_template" in flattened.add(Place(("value",)), value)
        return not (needs_template or any(p.array.is_parameter for p in flattened.pieces.values()))
    return False


def _count_hooks(module: Any) -> int:
    """Of the script's own. A library that adds one as it goes would add it again."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return sum(is_scripts(getattr(hook, "func", hook)) for hook in hooks) if hooks else 0


@torch.no_grad()
def _copy(saved: Any, own: Any) -> None:
    if not torch.is_tensor(own):
        own[...] = saved
    elif saved.shape != own.shape:
        own.data = saved.to(own.device)
    elif not torch.equal(saved := saved.to(own.device), own):
        own.copy_(saved)
