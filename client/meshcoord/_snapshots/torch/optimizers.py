"""What snapshots must know of torch's optimizers, beyond their state dicts."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from functools import cached_property
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.values.arrays import Array
from meshcoord._snapshots.values.containers import Path, name_of
from meshcoord._snapshots.values.stateful import Role, Saved, Stateful
from meshcoord._snapshots.values.walking import leaves

_STOCK = torch.optim.Optimizer
_HOOKS = ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post")
# For each optimizer: its parameters' ids, and their names in the script's state.
_names: Any = WeakIdKeyDictionary()


class Optimizer(Stateful):
    is_of_model = suits_any_mesh = True

    def __init__(self, wrapped: Any) -> None:
        super().__init__(wrapped)
        kind = type(wrapped)
        methods = (kind.state_dict, kind.load_state_dict)
        has_hooks = any(getattr(wrapped, f"_optimizer_{name}_hooks", None) for name in _HOOKS)
        is_stock = methods == (_STOCK.state_dict, _STOCK.load_state_dict) and not has_hooks
        self.is_safe_to_ask = is_stock
        # Each group's parameters, as they will be once the state is loaded.
        self._groups = [list(group["params"]) for group in getattr(wrapped, "param_groups", ())]
        self._frozen: set[int] = set()

    def notes(self, state: Any) -> dict[str, Any]:
        ids = list(map(id, self._parameters))
        if _names.get(self.wrapped, [None])[0] != ids:
            known = {id(each): name for name, each in _named_parameters(state).items()}
            _names[self.wrapped] = ids, [known.get(each) for each in ids]
        return {
            "class": type(self.wrapped).__name__,
            "sizes": list(map(len, self._groups)),
            "names": _names[self.wrapped][1],
            "frozen": [n for n, each in enumerate(self._parameters) if not each.requires_grad],
        }

    def role(self, path: Path) -> Role:
        return Role.DATA if path[:1] == ("param_groups",) else Role.WEIGHT

    def owns(self, path: Path, array: Array) -> bool:
        # Another's state dict isn't asked for, unless it must be.
        is_sharded = array.group is not None
        return self.role(path) is Role.WEIGHT and (self.is_safe_to_ask or is_sharded)

    def changes_only_in_step(self, path: Path) -> bool:
        return self.is_safe_to_ask and len(path) == 3 and path[0] == "state"

    def settings(self) -> dict[str, Any]:
        groups = getattr(self.wrapped, "param_groups", ())
        settings = [group | {"params": len(group["params"])} for group in groups]
        return {"param_groups": dict(enumerate(settings)), "groups": len(settings)}

    def expect(self, saved: Saved) -> str:
        notes, ours = saved.notes, type(self.wrapped).__name__
        if notes.get("class", ours) != ours:
            raise Misfit(f"is {ours} in the script, but {notes['class']} in the snapshot")
        sizes = list(map(len, self._groups))
        if notes.get("sizes", sizes) != sizes:
            self._groups, self._frozen = self._grown(saved), set(notes["frozen"])
        return ""

    def like(self, path: Path) -> Any:
        match path:
            case ("state", int(index), *_) if index < len(self._parameters):
                return self._parameters[index]
        return None

    def load(self, state: Any) -> None:
        self._add_parameters()
        before = [dict(group) for group in getattr(self.wrapped, "param_groups", ())]
        try:
            self._load(state)
        except ValueError as error:
            raise Misfit(f"refuses its saved state: {error}") from error
        # A captured graph goes on reading the tensors that it was given, such as a learning rate.
        kept: dict[int, Any] = {}
        for old, group in zip(before, getattr(self.wrapped, "param_groups", ()), strict=False):
            for key in (old.keys() & group.keys()) - {"params"}:
                group[key] = _in_own_tensors(group[key], old[key], kept)

    def _load(self, state: Any) -> None:
        if self.is_safe_to_ask:
            _STOCK.load_state_dict(self.wrapped, state | {"state": self._by_parameter(state)})
            return
        self.wrapped.load_state_dict(state)
        # That has cast each tensor to its parameter's dtype, even a master copy in fp32.
        for index, parameter in enumerate(self._parameters):
            loaded = _dict_in(getattr(self.wrapped, "state", None), parameter)
            for key, saved in _dict_in(_dict_in(state, "state"), index).items():
                now = loaded.get(key)
                if torch.is_tensor(saved) and torch.is_tensor(now) and now.dtype != saved.dtype:
                    loaded[key] = saved.to(now.device)

    def _by_parameter(self, state: Any) -> dict[Any, Any]:
        """torch takes these as they are. Given indices, it would cast each tensor to its
        parameter's dtype, and search all the parameters for each one."""
        indices = (index for group in state["param_groups"] for index in group["params"])
        parameters = dict(zip(indices, self._parameters, strict=False))
        return {parameters.get(key, key): value for key, value in state["state"].items()}

    @cached_property
    def _parameters(self) -> list[Any]:
        return [parameter for group in self._groups for parameter in group]

    def _grown(self, saved: Saved) -> list[list[Any]]:
        """The saved groups, if training had only added to those that the script has now."""
        known, names, sizes = (
            _named_parameters(saved.state),
            saved.notes["names"],
            saved.notes["sizes"],
        )
        found = iter([known.get(name) for name in names])
        groups = [[next(found) for _ in range(size)] for size in sizes]
        why = f"has groups of {sizes} parameters in the snapshot, and not in the script"
        if len(groups) < len(self._groups) or any(
            len(theirs) < len(ours) for ours, theirs in zip(self._groups, groups, strict=False)
        ):
            raise Misfit(why)
        for ours, theirs in zip(self._groups, groups, strict=False):
            if any(b is not None and a is not b for a, b in zip(ours, theirs, strict=False)):
                raise Misfit(why)
            theirs[: len(ours)] = ours
        if any(each is None for group in groups for each in group):
            raise Misfit(
                "had gained parameters that the script's state lacks", came_in_training=True
            )
        return groups

    def _add_parameters(self) -> None:
        groups = getattr(self.wrapped, "param_groups", [])
        known = {id(each) for group in groups for each in group["params"]}
        for index, parameter in enumerate(self._parameters):
            if id(parameter) not in known:
                parameter.requires_grad_(index not in self._frozen)
        for number, parameters in enumerate(self._groups):
            if number < len(groups):
                groups[number]["params"] += parameters[len(groups[number]["params"]) :]
            else:
                # Only some optimizers have a default for it. The saved one is loaded next.
                self.wrapped.add_param_group({"params": parameters, "lr": groups[0].get("lr")})


class Redundancy(Optimizer):
    """ZeroRedundancyOptimizer. Its own state dict would gather every rank's share on one."""

    def __init__(self, wrapped: Any) -> None:
        if wrapped._overlap_with_ddp:
            raise ValueError("has overlap_with_ddp, and so can take no state before it has stepped")
        super().__init__(wrapped)
        self.is_safe_to_ask = True

    def state(self) -> Any:
        own = self.wrapped.optim.state
        shares = {index: own[each] for index, each in enumerate(self._parameters) if each in own}
        return _STOCK.state_dict(self.wrapped) | {"state": shares}

    def share(self, path: Path) -> Collection[Hashable] | None:
        if path != ("state",):
            return None
        zero = self.wrapped
        if list(map(len, self._groups)) != [len(group["params"]) for group in zero.param_groups]:
            return range(len(self._parameters))  # They are divided again once all are there.
        return {
            n for n, each in enumerate(self._parameters) if zero._param_to_rank[each] == zero.rank
        }

    def _load(self, state: Any) -> None:
        zero, inner = self.wrapped, self.wrapped.optim
        _STOCK.load_state_dict(zero, state | {"state": {}})
        zero._sync_param_groups(zero.param_groups, inner.param_groups)
        own = {id(each) for group in inner.param_groups for each in group["params"]}
        inner.state.clear()
        inner.state.update({p: its for p, its in self._by_parameter(state).items() if id(p) in own})


def _dict_in(held: Any, key: Any) -> dict[Any, Any]:
    """An optimizer that wraps others may keep its state in any form."""
    found = held.get(key) if isinstance(held, dict) else None
    return found if isinstance(found, dict) else {}


def _named_parameters(state: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for path, leaf in leaves(state, ("state",)):
        if isinstance(leaf, torch.nn.Module):
            named |= dict(leaf.named_parameters(name_of(path)))
        elif isinstance(leaf, torch.Tensor):
            named[name_of(path)] = leaf
    return named


@torch.no_grad()
def _in_own_tensors(loaded: Any, own: Any, kept: dict[int, Any]) -> Any:
    """`kept` has, for each of the script's tensors that is in use again, what it has got."""
    if type(loaded) is type(own) is tuple and len(loaded) == len(own):
        return tuple(_in_own_tensors(a, b, kept) for a, b in zip(loaded, own, strict=True))
    if not (torch.is_tensor(loaded) and torch.is_tensor(own)):
        return loaded
    is_alike = (loaded.shape, loaded.dtype) == (own.shape, own.dtype)
    return own.copy_(loaded) if is_alike and kept.setdefault(id(own), loaded) is loaded else loaded
