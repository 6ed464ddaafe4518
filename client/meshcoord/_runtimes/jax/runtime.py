"""JAX: `jax.distributed`, and a `jax.sharding.Mesh` that matches the plan."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import jax
import numpy
from jax.experimental import mesh_utils
from jax.sharding import NamedSharding, PartitionSpec

from meshcoord._group_options import Choices
from meshcoord._identity import Place
from meshcoord._runtimes import torus
from meshcoord._runtimes.jax import distributed, hooks, private
from meshcoord._runtimes.jax.shardings import JaxShardings
from meshcoord._runtimes.no_groups import WithoutGroups, refuse_torchs_choices
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Error, UsageError
from meshcoord_protocol.job import GroupReport
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.text import count


class JaxWorld(WithoutGroups):
    def __init__(self, place: Place, choices: Choices) -> None:
        refuse_torchs_choices(choices, place.mesh)
        _join(place, choices.timeout)
        self.backend = jax.default_backend()
        self.devices: list[Any] = sorted(jax.local_devices(), key=lambda device: device.id)
        self.reports: list[GroupReport] = []
        _check_against_plan(place, len(self.devices))

        self.axes = place.mesh.resolve(jax.device_count())
        self.mesh = self.new_mesh(self.axes, choices)
        self.shardings = JaxShardings(self.mesh)
        position_of = {device: position for position, device in enumerate(self.mesh.devices.flat)}
        self.positions = [position_of[device] for device in self.devices]

    def new_mesh(self, axes: Mesh, choices: Choices) -> jax.sharding.Mesh:
        refuse_torchs_choices(choices, axes)
        started = time.monotonic()
        mesh = jax.sharding.Mesh(arrange_devices(axes, jax.devices()), axes.names)
        if eager := [axis for axis in axes.names if choices.is_eager([axis])]:
            _prove(mesh, axes, eager)
        seconds = time.monotonic() - started
        self.reports += [
            GroupReport(a.name, a.size, a.name in eager, False, seconds) for a in axes.axes
        ]
        return mesh


def arrange_devices(axes: Mesh, devices: Sequence[Any]) -> Any:
    # Ids aren't consecutive, and on GPUs they needn't follow the processes.
    ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
    if ordered[0].platform != "tpu":
        return numpy.array(ordered).reshape(axes.shape)

    def slice_of(device: Any) -> int:
        return getattr(device, "slice_index", 0)

    def arrange(members: Sequence[Any], shape: tuple[int, ...], may_split: bool) -> Any:
        return mesh_utils.create_device_mesh(shape, members, allow_split_physical_axes=may_split)

    by_slice = sorted(devices, key=lambda device: (slice_of(device), device.id))
    return torus.lay_out(axes, [list(each) for _, each in groupby(by_slice, slice_of)], arrange)


def _join(place: Place, timeout: float | None) -> None:
    alone = place.world_size == 1
    if jax.distributed.is_initialized() or (alone and not place.assignment):
        return
    if private.backend_has_started():
        if alone:
            return
        raise UsageError(
            "JAX has already started on this process alone, so it can't join the others. "
            "Call meshcoord.init() before jax.devices() and before any computation."
        )
    hooks.install()
    if place.rendezvous and not place.assignment:
        # torchrun's own store has the port that it names.
        place = replace(place, rendezvous=Address(place.rendezvous.host, place.rendezvous.port + 1))
    distributed.start(place, {"initialization_timeout": timeout and max(1, round(timeout))})


def _check_against_plan(place: Place, local_devices: int) -> None:
    if not place.spec:
        return
    planned = (place.spec.device.value, len(place.positions), place.world_size)
    platform = jax.default_backend().replace("gpu", "cuda")
    if (platform, local_devices, jax.process_count()) != planned:
        raise UsageError(
            f"the plan has {count(planned[2], 'worker')}, and {planned[1]} {planned[0]} devices "
            f"here, but JAX has {jax.process_count()}, and {local_devices} {platform} devices. "
            "Call meshcoord.init() before any other JAX call, and check --device."
        )
    # On TPU the hardware numbers the processes.
    if platform != "tpu" and jax.process_index() != place.rank:
        raise UsageError(
            f"the script started jax.distributed as process {jax.process_index()}, but it was "
            f"launched as rank {place.rank}. Leave out process_id=."
        )


def _prove(mesh: jax.sharding.Mesh, axes: Mesh, names: Sequence[str]) -> None:
    """Add up the devices' positions along each axis. The sums show who took part."""
    everywhere = PartitionSpec(axes.names)
    positions = numpy.arange(axes.size, dtype=numpy.uint32)
    sharded = jax.make_array_from_callback(
        positions.shape, NamedSharding(mesh, everywhere), positions.__getitem__
    )
    add_up = jax.shard_map(
        lambda ours: [jax.lax.psum(ours, name) for name in names],
        mesh=mesh,
        in_specs=everywhere,
        out_specs=everywhere,
        check_vma=False,
    )
    for name, sums in zip(names, jax.jit(add_up)(sharded), strict=True):
        for shard in sums.addressable_shards:
            expected = sum(axes.group(shard.index[0].start or 0, [name])) % 2**32
            if (found := int(numpy.asarray(shard.data)[0])) != expected:
                raise Error(f"the probe of axis {name} should give {expected}, but gave {found}.")


start = JaxWorld
