"""PyTorch/XLA: PJRT in either mode, and a torch_xla Mesh."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from meshcoord._group_options import GroupOptions
from meshcoord._identity import WorkerIdentity
from meshcoord._runtimes import torus
from meshcoord._runtimes.no_groups import WithoutGroups, refuse_torchs_options
from meshcoord._runtimes.xla import private
from meshcoord._runtimes.xla.shardings import XlaShardings
from meshcoord_protocol.errors import Error, UsageError
from meshcoord_protocol.job import GroupReport, Mode
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.rules.compatibility import XLA_ON_CPU, mode_change, pod_is_larger


class XlaAdapter(WithoutGroups):
    def __init__(self, identity: WorkerIdentity, options: GroupOptions) -> None:
        refuse_torchs_options(options, identity.mesh)
        self.backend = str(xr.device_type()).lower()
        if self.backend == "cpu" and identity.world_size > 1:
            raise UsageError(XLA_ON_CPU.format(processes=identity.world_size))
        self._mode = identity.mode
        _start_pjrt(identity)
        self.reports: list[GroupReport] = []

        # The runtime numbers the devices. A mesh holds their indices in this order.
        self._attributes = sorted(xr.global_runtime_device_attributes(), key=_ordinal)
        names = [device["name"] for device in self._attributes]
        self._ours = [names.index(name) for name in private.local_device_names()]
        if identity.assignment and len(self._ours) != len(identity.positions):
            raise UsageError(
                f"the plan has {len(identity.positions)} devices here, but PJRT has "
                f"{len(self._ours)}. Call meshcoord.init() before any tensor is on an XLA device."
            )
        if identity.assignment and xr.process_count() > identity.world_size:
            raise UsageError(pod_is_larger(xr.process_count(), identity.world_size))
        # In SPMD mode, one virtual device stands for all of them.
        self.devices: list[Any] = [torch_xla.device()]
        self.axes = identity.mesh.resolve(len(names))
        self.mesh = self.new_mesh(self.axes, options)
        self.shardings = XlaShardings(self.mesh)
        self.positions = [list(self.mesh.device_ids).index(index) for index in self._ours]

    def new_mesh(self, axes: Mesh, options: GroupOptions) -> Any:
        refuse_torchs_options(options, axes)
        started = time.monotonic()
        mesh = xs.Mesh(arrange_devices(axes, self._attributes).flatten(), axes.shape, axes.names)
        for axis in axes.axes:
            if eager := options.is_eager([axis.name]):
                self._prove(mesh, axes, axis.name)
            self.reports.append(
                GroupReport(axis.name, axis.size, eager, False, time.monotonic() - started)
            )
            started = time.monotonic()
        return mesh

    def _prove(self, mesh: Any, axes: Mesh, name: str) -> None:
        """Add up numbers that are spread along the axis."""
        size = axes.shape[axes.names.index(name)]
        if self._mode is Mode.SPMD:
            spread = torch.arange(size, dtype=torch.int32).to(self.devices[0])
            xs.mark_sharding(spread, mesh, (name,))
            total = spread.sum()
        else:
            ids = [int(index) for index in mesh.device_ids]
            ours = axes.coords(ids.index(self._ours[0]))[name]
            groups = [[ids[position] for position in group] for group in axes.groups([name])]
            value = torch.tensor(ours, dtype=torch.int32, device=self.devices[0])
            total = xm.all_reduce(xm.REDUCE_SUM, value, groups=groups)
        if (found := int(total.cpu())) != sum(range(size)):
            raise Error(
                f"the probe of axis {name} should give {sum(range(size))}, but gave {found}."
            )


def arrange_devices(axes: Mesh, attributes: Sequence[dict[str, Any]]) -> Any:
    """Indices into `attributes`, in the mesh's shape."""
    if "coords" not in attributes[0]:
        return numpy.arange(len(attributes)).reshape(axes.shape)

    def arrange(members: Sequence[int], shape: tuple[int, ...], may_split: bool) -> Any:
        cells = numpy.array(
            [
                [*attributes[index]["coords"], attributes[index].get("core_on_chip", 0)]
                for index in members
            ]
        )
        cells -= cells.min(axis=0)
        grid = numpy.empty(cells.max(axis=0) + 1, dtype=int)
        grid[tuple(cells.T)] = members
        return private.fit_to_torus(grid[..., 0] if grid.shape[-1] == 1 else grid, shape, may_split)

    slices: dict[int, list[int]] = {}
    for index, device in enumerate(attributes):
        slices.setdefault(device.get("slice_index", 0), []).append(index)
    return torus.lay_out(axes, [slices[number] for number in sorted(slices)], arrange)


def _start_pjrt(identity: WorkerIdentity) -> None:
    if identity.mode is Mode.PER_DEVICE and xr.is_spmd():
        raise UsageError(mode_change(Mode.SPMD, Mode.PER_DEVICE))
    workers_here = (
        len(identity.assignment.ranks)
        if identity.assignment
        else os.environ.get("LOCAL_WORLD_SIZE", 1)
    )
    os.environ.setdefault("PJRT_LOCAL_PROCESS_RANK", str(identity.local_rank or 0))
    os.environ.setdefault("PJRT_LOCAL_PROCESS_COUNT", str(workers_here))
    if identity.mode is Mode.SPMD:
        auto = bool(identity.spec and identity.spec.auto_sharding)
        if auto or not xr.is_spmd():
            xr.use_spmd(auto=auto)
    elif not identity.assignment and identity.world_size > 1:
        # No agent has set the per-chip variables.
        private.start_one_of_several(identity.local_rank or 0, int(workers_here))
    else:
        xm.set_replication(torch_xla.device(), xm.get_xla_supported_devices())


def _ordinal(device: dict[str, Any]) -> int:
    return int(device["name"].rpartition(":")[2])


start = XlaAdapter
