"""Stand-in TPU devices, laid out by each runtime's real mesh utility."""

import itertools
from dataclasses import dataclass

import numpy
import pytest

from meshcoord_protocol.mesh import Mesh


@dataclass(frozen=True)
class Chip:
    id: int
    process_index: int
    slice_index: int
    coords: tuple[int, int, int]
    core_on_chip: int = 0
    platform: str = "tpu"
    device_kind: str = "TPU v4"


def pod(*dimensions, slices=1):
    """Process numbers run against the ids, as they are free to on real hardware."""
    cells = itertools.product(range(slices), itertools.product(*map(range, dimensions)))
    return [Chip(number, 99 - number // 4, *cell) for number, cell in enumerate(cells)]


def with_jax(mesh, chips):
    pytest.importorskip("jax")
    from meshcoord._runtimes.jax.runtime import arrange_devices

    return arrange_devices(Mesh.parse(mesh), chips[::-1])


def with_xla(mesh, chips):
    from meshcoord._runtimes.xla.runtime import arrange_devices

    return numpy.array(chips)[arrange_devices(Mesh.parse(mesh), list(map(vars, chips)))]


@pytest.fixture(params=[with_jax, pytest.param(with_xla, marks=pytest.mark.xla)])
def arrange(request, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    return request.param


def spans(chips):
    """How far they reach along each physical axis."""
    return [len(set(values)) for values in zip(*(chip.coords for chip in chips), strict=True)]


def test_the_inner_axis_takes_whole_physical_axes(arrange, recwarn):
    grid = arrange("dp=4,tp=4", pod(2, 2, 4))
    assert [spans(row) for row in grid] == [[2, 2, 1]] * 4
    assert not [warning for warning in recwarn if "splitting" in str(warning.message)]


def test_a_physical_axis_is_split_only_with_a_warning(arrange):
    with pytest.warns(UserWarning, match="only by splitting one of its physical axes"):
        grid = arrange("dp=8,tp=8", pod(4, 4, 4))
    assert len(set(grid.flat)) == 64


def test_slices_lie_along_the_outermost_axes(arrange):
    grid = arrange("pp=2,dp=4,tp=2", pod(2, 2, 1, slices=4))
    slices = numpy.vectorize(lambda chip: chip.slice_index)(grid)
    assert slices[:, :, 0].tolist() == slices[:, :, 1].tolist() == [[0, 0, 1, 1], [2, 2, 3, 3]]


def test_several_slices_come_out_as_in_jaxs_own_hybrid_mesh():
    mesh_utils = pytest.importorskip("jax.experimental.mesh_utils")
    chips = pod(2, 2, 4, slices=2)
    theirs = mesh_utils.create_hybrid_device_mesh((4, 4), (2, 1), chips)
    assert with_jax("dp=8,tp=4", chips).tolist() == theirs.tolist()
