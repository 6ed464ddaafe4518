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

from meshcoord._group_options import GroupOptions
from meshcoord._identity import WorkerIdentity
from meshcoord._runtimes import torus
from meshcoord._runtimes.jax import distributed, private
from meshcoord._runtimes.jax.shardings import JaxShardings
from meshcoord._runtimes.no_groups import WithoutGroups, refuse_torchs_options
from meshcoord_hooks import startup
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Error, UsageError
from meshcoord_protocol.job import GroupReport
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.text import count


class JaxAdapter(WithoutGroups):
    def __init__(self, identity: WorkerIdentity, options: GroupOptions) -> None:
        refuse_torchs_options(options, identity.mesh)
        _join(identity, options.timeout)
        self.backend = jax.default_backend()
        self.devices: list[Any] = sorted(jax.local_devices(), key=lambda device: device.id)
        self.reports: list[GroupReport] = []
        _check_against_plan(identity, len(self.devices))

        self.axes = identity.mesh.resolve(jax.device_count())
        self.mesh = self.new_mesh(self.axes, options)
        self.shardings = JaxShardings(self.mesh)
        position_of = {device: position for position, device in enumerate(self.mesh.devices.flat)}
        self.positions = [position_of[device] for device in self.devices]

    def new_mesh(self, axes: Mesh, options: GroupOptions) -> jax.sharding.Mesh:
        refuse_torchs_options(options, axes)
        started = time.monotonic()
        mesh = jax.sharding.Mesh(arrange_devices(axes, jax.devices()), axes.names)
        if eager := [axis for axis in axes.names if options.is_eager([axis])]:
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


def _join(identity: WorkerIdentity, timeout: float | None) -> None:
    alone = identity.world_size == 1
    if jax.distributed.is_initialized() or (alone and not identity.assignment):
        return
    if private.backend_has_started():
        if alone:
            return
        raise UsageError(
            "JAX has already started on this process alone, so it can't join the others. "
            "Call meshcoord.init() before jax.devices() and before any computation."
        )
    startup.in_session(is_jax=True)
    if identity.rendezvous and not identity.assignment:
        # torchrun's own store has the port that it names.
        identity = replace(
            identity, rendezvous=Address(identity.rendezvous.host, identity.rendezvous.port + 1)
        )
    distributed.start(identity, {"initialization_timeout": timeout and max(1, round(timeout))})


def _check_against_plan(identity: WorkerIdentity, local_devices: int) -> None:
    if not identity.spec:
        return
    planned = (identity.spec.device.value, len(identity.positions), identity.world_size)
    platform = jax.default_backend().replace("gpu", "cuda")
    if (platform, local_devices, jax.process_count()) != planned:
        raise UsageError(
            f"the plan has {count(planned[2], 'worker')}, and {planned[1]} {planned[0]} devices "
            f"here, but JAX has {jax.process_count()}, and {local_devices} {platform} devices. "
            "Call meshcoord.init() before any other JAX call, and check --device."
        )
    # On TPU the hardware numbers the processes.
    if platform != "tpu" and jax.process_index() != identity.rank:
        raise UsageError(
            f"the script started jax.distributed as process {jax.process_index()}, but it was "
            f"launched as rank {identity.rank}. Leave out process_id=."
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


start = JaxAdapter
