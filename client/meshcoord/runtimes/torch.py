"""PyTorch: the device, the default process group, and a DeviceMesh of proven groups."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshcoord.place import Place
from meshcoord_protocol.errors import Error, UsageError
from meshcoord_protocol.job import GroupReport
from meshcoord_protocol.wording import named_ranks


class TorchWorld:
    def __init__(self, place: Place, backend: str | None, timeout: float | None) -> None:
        self._place = place
        self._timeout = None if timeout is None else timedelta(seconds=timeout)
        self._groups: dict[frozenset[str], dist.ProcessGroup] = {}
        self.reports: list[GroupReport] = []

        if backend and not dist.is_backend_available(backend):
            raise UsageError(f"this build of torch has no backend {backend!r}.")
        started = time.monotonic()
        self.device = _select_device(place, backend)
        self._owns_world = not dist.is_initialized()
        if self._owns_world:
            self._start_world(backend or ("nccl" if self.device.type == "cuda" else "gloo"))
        else:
            self._check_adopted_world(backend)
        self.backend = str(dist.get_backend())
        self._prove("world", None, range(place.world_size), started)
        self._check_meshes_match()

        mesh = place.mesh
        self.mesh = DeviceMesh.from_group(
            [self.group([name]) for name in mesh.names],
            self.device.type,
            mesh=torch.arange(mesh.size, dtype=torch.int, device="cpu").reshape(mesh.shape),
            mesh_dim_names=mesh.names,
        )

    def group(self, axes: Sequence[str]) -> dist.ProcessGroup:
        """Made at the first call, in which every rank must take part."""
        mesh, key = self._place.mesh, frozenset(axes)
        if key not in self._groups:
            started = time.monotonic()
            members = mesh.group(self._place.rank, axes)
            name = ",".join(axis for axis in mesh.names if axis in key)
            group, _ = dist.new_subgroups_by_enumeration(
                mesh.groups(axes), timeout=self._timeout, group_desc=f"mesh_{name}"
            )
            self._prove(name, group, members, started)
            self._groups[key] = group
        return self._groups[key]

    def close(self) -> None:
        """Destroy what we made. A world that the script started stays the script's."""
        if not dist.is_initialized():
            return
        if self._owns_world:
            dist.destroy_process_group()
        else:
            for group in self._groups.values():
                dist.destroy_process_group(group)

    def _start_world(self, backend: str) -> None:
        place = self._place
        alone = place.world_size == 1 and "MASTER_ADDR" not in os.environ
        if not alone and not {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
            raise UsageError(
                f"a world of {place.world_size} needs MASTER_ADDR and MASTER_PORT. "
                "Set them, or start the script with meshrun."
            )
        dist.init_process_group(
            backend,
            rank=place.rank,
            world_size=place.world_size,
            timeout=self._timeout,
            store=dist.HashStore() if alone else _fresh_store(place, self._timeout),
            device_id=self.device if self.device.type == "cuda" else None,
        )

    def _check_adopted_world(self, backend: str | None) -> None:
        place = self._place
        if (dist.get_rank(), dist.get_world_size()) != (place.rank, place.world_size):
            raise UsageError(
                f"the script started torch.distributed as rank {dist.get_rank()} of "
                f"{dist.get_world_size()}, but it was launched as rank {place.rank} of "
                f"{place.world_size}. Leave out rank= and world_size=."
            )
        if backend and backend not in dist.get_backend_config():
            raise UsageError(
                f"init(backend={backend!r}) contradicts the script's own init_process_group, "
                f"which chose {dist.get_backend_config()}."
            )

    def _check_meshes_match(self) -> None:
        """Ranks with different meshes would wait for ever in each other's new_group calls."""
        ours = str(self._place.mesh)
        checksum = zlib.crc32(ours.encode())
        extremes = torch.tensor([checksum, -checksum], device=self.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        if extremes.tolist() == [checksum, -checksum]:
            return
        meshes = [""] * self._place.world_size
        dist.all_gather_object(meshes, ours)
        by_mesh = {m: [r for r, theirs in enumerate(meshes) if theirs == m] for m in set(meshes)}
        sides = "; ".join(f"{named_ranks(r)}: {m}" for m, r in sorted(by_mesh.items()))
        raise UsageError(f"init(mesh=) must be the same on every rank, but is not ({sides}).")

    def _prove(
        self, name: str, group: dist.ProcessGroup | None, members: Sequence[int], started: float
    ) -> None:
        """Run a collective whose answer shows that the right ranks took part."""
        probe = torch.tensor([1, self._place.rank], dtype=torch.int64, device=self.device)
        dist.all_reduce(probe, group=group)
        if (answer := probe.tolist()) != [len(members), sum(members)]:
            raise Error(
                f"group {name} should hold {named_ranks(members)}, but its probe found "
                f"{answer[0]} ranks whose numbers add up to {answer[1]}."
            )
        seconds = time.monotonic() - started
        self.reports.append(
            GroupReport(name, len(members), eager=True, split=False, seconds=seconds)
        )


_worlds_started = 0


def _fresh_store(place: Place, timeout: timedelta | None) -> dist.Store:
    """The launcher's store outlives a world, so each world keeps its keys under its own prefix."""
    global _worlds_started
    _worlds_started += 1
    limit = timeout or dist.constants.default_pg_timeout
    store, *_ = next(dist.rendezvous("env://", place.rank, place.world_size, timeout=limit))
    return dist.PrefixStore(f"meshcoord/{place.generation}/{_worlds_started}", store)


def _select_device(place: Place, backend: str | None) -> torch.device:
    if backend == "gloo" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(place.local_rank)
    return torch.device("cuda", place.local_rank)
