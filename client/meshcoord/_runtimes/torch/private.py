"""Everything that we need of torch and that it doesn't make public."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Their type stubs are incomplete, and differ between the versions that we support.
c10d: Any = dist.distributed_c10d
_C: Any = torch._C

_CPU = torch.device("cpu")
_GLOO_LAZY = "TORCH_GLOO_LAZY_INIT"


def gpu_selected_by_script() -> int | None:
    if dist.is_initialized() and (bound := world().bound_device_id):
        return int(bound.index)
    if not torch.cuda.is_initialized():
        return None
    # Asking for a GPU's name initializes CUDA too, and leaves GPU 0 current but with no context.
    current = torch.cuda.current_device()
    return current if current or _C._cuda_hasPrimaryContext(0) else None


def exists(group: dist.ProcessGroup) -> bool:
    """Whether a group is still there. The script may have destroyed it."""
    return group in c10d._world.pg_map


def forget(groups: list[dist.ProcessGroup] | None) -> list[dist.ProcessGroup]:
    """Take these groups out of torch's tables, or all of them, and touch no connection.

    It returns them in the order in which every rank can shut them down.
    """
    tables = c10d._world
    names = {g: name for g, name in tables.pg_names.items() if groups is None or g in groups}
    for group, name in names.items():
        for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag"):
            getattr(tables, table).pop(group, None)
        tables.pg_coalesce_state.pop(group, None)
        for tagged in tables.tags_to_pg.values():
            tagged[:] = [each for each in tagged if each is not group]
        c10d._unregister_process_group(name)
    if groups is None:
        c10d._update_default_pg(None)
        tables.group_count = 0
    return list(reversed(names))


def world_store() -> dist.Store:
    store: dist.Store = c10d._get_default_store()
    return store


def default_timeout(backend: str) -> timedelta:
    timeout: timedelta = c10d._get_default_timeout(dist.Backend(backend))
    return timeout


def backend_names(backend: str) -> set[str]:
    """The backends in one name, or in a list such as cpu:gloo,cuda:nccl."""
    return {pair.rpartition(":")[2] for pair in backend.split(",")}


def world_backends() -> set[str]:
    return backend_names(dist.get_backend_config())


def world_can_split(device: torch.device) -> bool:
    if world_backends() != {"nccl" if device.type == "cuda" else "gloo"}:
        return False
    return bool(world()._get_backend(device).supports_splitting)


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


def group_of_members(
    store: dist.Store,
    ranks: list[int],
    name: str,
    backend: str,
    timeout: timedelta,
    device: torch.device,
    eager: bool,
    label: str = "",
) -> dist.ProcessGroup:
    """A group that only its members make.

    `new_group(use_local_synchronization=True)` won't do. It still splits under a world that is
    bound to a device, and it names the group by how many groups each member holds, so members of
    overlapping groups never meet.
    """
    connect_to = device if eager and device.type == "cuda" and "nccl" in backend else None
    with _world_bound_to(None), gloo_connecting(eager):
        group: dist.ProcessGroup = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            ranks,
            dist.Backend(backend),
            store,
            name,
            timeout=timeout,
            device_id=connect_to,
            group_desc=label or name,
        )[0]
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def split_world(
    store: dist.Store,
    parts: list[list[int]],
    name: str,
    timeout: timedelta,
    device: torch.device,
    label: str = "",
) -> dist.ProcessGroup | None:
    """One split of the world, which must be connected. None for a rank that is in no part."""
    # torch fills this in only for a process's first world, and crashes in splitting any other.
    backend: Any = world()._get_backend(device)
    backend.options.global_ranks_in_group = list(range(dist.get_world_size()))
    if device.type == "cpu":
        ours = next((part for part in parts if dist.get_rank() in part), None)
        return _split_gloo(store, ours, name, label or name, timeout) if ours else None
    # The options are new because torch writes into them, and 2.9 into the parent's.
    options = dist.ProcessGroupNCCL.Options()
    with _world_bound_to(device), _naming_groups(name):
        group = dist.split_group(
            split_ranks=parts, timeout=timeout, pg_options=options, group_desc=label or name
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
