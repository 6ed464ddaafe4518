"""Everything that we need of torch and that it doesn't make public.

If a name has moved, or a call no longer takes our arguments, groups come from `dist.new_group`.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from meshcoord._runtimes.torch.recipe import Recipe
from meshcoord_hooks.features import Feature
from meshcoord_hooks.patches import misfit
from meshcoord_protocol.errors import UsageError

# Their type stubs are incomplete, and differ between the versions that we support.
c10d: Any = dist.distributed_c10d
_C: Any = torch._C

QUICK_GROUPS = Feature("making groups by splitting, or with fewer round trips")
_TABLES = ("pg_map", "pg_names", "pg_backend_config", "pg_group_ranks", "pg_to_tag", "tags_to_pg")
NEEDS = (
    *("_new_process_group_helper", "_process_group_name", "_register_process_group"),
    *(f"_world.{table}" for table in _TABLES),
    *("ProcessGroup._get_backend", "ProcessGroup._register_backend", "ProcessGroup._device_types"),
    *("ProcessGroup._set_default_backend", "ProcessGroupGloo._Options"),
)

_CPU = torch.device("cpu")
_GLOO_LAZY = "TORCH_GLOO_LAZY_INIT"


def gpu_selected_by_script() -> int | None:
    if dist.is_initialized() and (bound := world().bound_device_id):
        return int(bound.index)
    if not torch.cuda.is_initialized():
        return None
    # Asking for a GPU's name initializes CUDA too, and leaves GPU 0 current but with no context.
    current = torch.cuda.current_device()
    has_context = getattr(_C, "_cuda_hasPrimaryContext", lambda _: False)
    return current if current or has_context(0) else None


def exists(group: dist.ProcessGroup) -> bool:
    """Whether a group is still there. The script may have destroyed it."""
    with contextlib.suppress(ValueError):
        return bool(dist.get_backend(group))
    return False


def default_timeout(backend: str) -> timedelta:
    nccls = dist.constants.default_pg_nccl_timeout if backend.startswith("nccl") else None
    return nccls or dist.default_pg_timeout


def is_new_nccl(backend: str) -> bool:
    """Whether it is torch 2.15's, which binds a group to one GPU, and connects it as it is made."""
    names = backend_names(backend)
    has_old = getattr(dist, "ProcessGroupNCCL", None) is not getattr(
        dist, "ProcessGroupNCCL2", None
    )
    wants_old = has_old and os.environ.get("TORCH_DIST_USE_NCCL2") == "0"
    is_default = "nccl" in names and torch.__version__ >= "2.15.0a0" and not wants_old
    return is_default or not names.isdisjoint({"nccl2", "nccl-lazy"})


def nccl_arguments(backend: str, device: torch.device, eager: bool) -> tuple[Any, Any]:
    """A group's `device_id` and options. With no device, the new NCCL would guess one."""
    if device.type != "cuda" or "nccl" not in backend:
        return None, None
    if eager or not is_new_nccl(backend):
        return device if eager else None, None
    options: Any = dist.ProcessGroupNCCL.Options()
    options.lazy_init = True
    return device, options


def backend_names(backend: str) -> set[str]:
    """The backends in one name, or in a list such as cpu:gloo,cuda:nccl."""
    return {pair.rpartition(":")[2] for pair in backend.split(",")}


def world_backends() -> set[str]:
    return backend_names(dist.get_backend_config())


def world_can_split(device: torch.device) -> bool:
    if world_backends() != {"nccl" if device.type == "cuda" else "gloo"}:
        return False
    return not _fits() or bool(world()._get_backend(device).supports_splitting)


def gloo_is_lazy() -> bool:
    return os.environ.get(_GLOO_LAZY, "0").lower() in ("1", "y", "yes", "t", "true")


@contextlib.contextmanager
def gloo_connecting(eager: bool) -> Iterator[None]:
    """Gloo reads this variable each time that a group is made."""
    before = os.environ.get(_GLOO_LAZY)
    os.environ[_GLOO_LAZY] = "0" if eager else "1"
    try:
        yield
    finally:
        del os.environ[_GLOO_LAZY]
        if before is not None:
            os.environ[_GLOO_LAZY] = before


def make_group(
    store: dist.Store,
    ranks: list[int],
    parts: Callable[[], list[list[int]]] | None,
    name: str,
    recipe: Recipe,
    device: torch.device,
    label: str,
) -> dist.ProcessGroup | None:
    """A group of these ranks, or None if we aren't one.

    If every rank makes this call, `parts` gives all the groups that it makes.
    """
    backend, timeout, is_member = recipe.backend, recipe.timeout, dist.get_rank() in ranks
    device_id, options = nccl_arguments(backend, device, recipe.eager)
    if _fits():
        try:
            if parts and recipe.split:
                return _split_world(store, parts(), name, timeout, device, label)
            with _world_bound_to(None), gloo_connecting(recipe.eager):
                made = store, ranks, name, backend, timeout, label, device_id, options
                return _group_of_members(*made) if is_member else None
        except (AttributeError, TypeError) as error:
            QUICK_GROUPS.fail(error)

    def new_group(members: list[int], is_local: bool) -> Any:
        with _world_bound_to(None), gloo_connecting(recipe.eager):
            return dist.new_group(members, timeout, backend, options, is_local, label, device_id)

    # By itself, torch names a group by how many this rank has made. So unless every rank makes
    # every group, this one or the script's next would never meet.
    if hasattr(c10d, "_process_group_name"):
        with _naming_groups(name):
            return new_group(ranks, is_local=True) if is_member else None
    if not parts:
        raise UsageError(
            f"with torch {torch.__version__}, a group can't be made by its members alone. "
            "Have every rank call torch.distributed.new_group() instead."
        )
    groups = [new_group(part, is_local=False) for part in parts()]
    return next((each for each in groups if isinstance(each, dist.ProcessGroup)), None)


def _fits() -> bool:
    if why := misfit(c10d, NEEDS):
        QUICK_GROUPS.turn_off(why)
    return QUICK_GROUPS.is_on


def _group_of_members(
    store: dist.Store,
    ranks: list[int],
    name: str,
    backend: str,
    timeout: timedelta,
    label: str,
    device_id: torch.device | None,
    options: object,
) -> dist.ProcessGroup:
    """A group that only its members make.

    `new_group(use_local_synchronization=True)` names the group by how many groups each member has
    made, on which members of overlapping groups must first agree.
    """
    group: dist.ProcessGroup = c10d._new_process_group_helper(
        len(ranks),
        ranks.index(dist.get_rank()),
        ranks,
        dist.Backend(backend),
        store,
        name,
        backend_options=options,
        timeout=timeout,
        device_id=device_id,
        group_desc=label,
    )[0]
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def _split_world(
    store: dist.Store,
    parts: list[list[int]],
    name: str,
    timeout: timedelta,
    device: torch.device,
    label: str,
) -> dist.ProcessGroup | None:
    """One split of the world, which must be connected. None for a rank that is in no part."""
    # torch fills this in only for a process's first world, and crashes in splitting any other.
    backend: Any = world()._get_backend(device)
    backend.options.global_ranks_in_group = list(range(dist.get_world_size()))
    if device.type == "cpu":
        ours = next((part for part in parts if dist.get_rank() in part), None)
        return _split_gloo(store, ours, name, label, timeout) if ours else None
    # The options are new because torch writes into them, and 2.9 into the parent's.
    options = dist.ProcessGroupNCCL.Options()
    with _world_bound_to(device), _naming_groups(name):
        group = dist.split_group(
            split_ranks=parts, timeout=timeout, pg_options=options, group_desc=label
        )
    return group if isinstance(group, dist.ProcessGroup) else None


def _split_gloo(
    store: dist.Store, ranks: list[int], name: str, label: str, timeout: timedelta
) -> dist.ProcessGroup:
    """Gloo can split, though `dist.split_group` refuses to without an accelerator."""
    whole, gloo = world(), dist.ProcessGroup.BackendType.GLOO
    backend: Any = whole._get_backend(_CPU)
    options = c10d.ProcessGroupGloo._Options()
    options._devices, options._threads = backend.options._devices, backend.options._threads

    # The world lists its backend for CPU and for CUDA, and would split it twice over the same keys.
    parent = c10d.ProcessGroup(_SharedStore.of(store), whole.rank(), whole.size())
    parent._set_default_backend(gloo)
    parent._register_backend(_CPU, gloo, backend)
    group: dist.ProcessGroup = parent.split_group(ranks, timeout, options, name, label)
    for device in set(whole._device_types) - {_CPU}:
        group._register_backend(device, gloo, group._get_backend(_CPU))

    registry = c10d._world
    registry.pg_map[group] = (dist.get_backend(), group.get_group_store())
    registry.pg_names[group] = name
    registry.pg_backend_config[group] = dist.get_backend_config()
    registry.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    registry.pg_to_tag[group] = f"ptd:{name}"
    for tag in ("", f"ptd:{name}"):
        registry.tags_to_pg.setdefault(tag, []).append(group)
    c10d._register_process_group(name, group)
    if attach_recorder := getattr(c10d, "_maybe_attach_flight_recorder", None):
        attach_recorder(group, c10d.BackendConfig(dist.get_backend()), ranks)
    return group


class _SharedStore(dist.Store):
    """A store whose clones are itself.

    A split clones its store twice, and each clone of a TCPStore is a new connection and a DNS
    query. Gloo uses the store only while it connects, so it can share ours.
    """

    _latest: _SharedStore | None = None

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store = store

    @classmethod
    def of(cls, store: dist.Store) -> _SharedStore:
        """C++ doesn't keep the Python half of a store alive, so we do."""
        if cls._latest is None or cls._latest._store is not store:
            cls._latest = cls(store)
        return cls._latest

    def clone(self) -> _SharedStore:
        return self

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def wait(self, keys: list[str], *timeout: Any) -> None:
        self._store.wait(keys, *timeout)


@contextlib.contextmanager
def _world_bound_to(device: torch.device | None) -> Iterator[None]:
    """torch splits exactly when the world is bound to a device."""
    whole = world()
    before, whole.bound_device_id = whole.bound_device_id, device
    try:
        yield
    finally:
        whole.bound_device_id = before


@contextlib.contextmanager
def _naming_groups(name: str) -> Iterator[None]:
    """torch would name a split by how many groups this rank holds, which its peers may not.

    The name is the group's prefix in the store, and the flight recorder's key for it.
    """
    usual, c10d._process_group_name = c10d._process_group_name, lambda *_, **__: name
    try:
        yield
    finally:
        c10d._process_group_name = usual


def world() -> dist.ProcessGroup:
    assert dist.group.WORLD
    return dist.group.WORLD
