import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.mesh import Axis, Mesh


def test_the_last_axis_varies_fastest():
    mesh = Mesh.parse(" dp = -1, tp=4").resolve(8)
    assert str(mesh) == "dp=2,tp=4"
    assert mesh.coords(6) == {"dp": 1, "tp": 2}
    assert mesh.groups(["tp"]) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert mesh.group(6, ["dp"]) == [2, 6]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "is not NAME=SIZE"),
        ("dp", "'dp' is not NAME=SIZE"),
        ("dp=2,", "is not NAME=SIZE"),
        ("dp=2 tp=2", "is not NAME=SIZE"),
        ("dp=1.5", "is not NAME=SIZE"),
        ("dp=0", "has size 0"),
        ("dp=-2", "has size -2"),
        ("dp=99999999999", "has size 99999999999"),
        ("2=2", "must be a word"),
        ("dp=2,dp=2", "names axis dp twice"),
        ("dp=-1,tp=-1", "more than one -1"),
        (",".join(f"a{n}=1" for n in range(17)), "from 1 to 16"),
    ],
)
def test_a_bad_mesh_is_explained(text, complaint):
    with pytest.raises(UsageError, match=complaint):
        Mesh.parse(text)


@given(st.text(alphabet="dpt=,-0123 é\n"))
def test_any_text_is_refused_or_reads_back_the_same(text):
    try:
        mesh = Mesh.parse(text)
    except UsageError:
        return
    assert Mesh.parse(str(mesh)) == mesh


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_groups_and_coords_agree_with_numpy(shape, data):
    mesh = Mesh(tuple(Axis(f"a{n}", size) for n, size in enumerate(shape)))
    chosen = sorted(data.draw(st.sets(st.sampled_from(range(len(shape))), min_size=1)))
    grid = numpy.arange(mesh.size).reshape(shape)
    last = numpy.moveaxis(grid, chosen, range(-len(chosen), 0))
    expected = last.reshape(-1, numpy.prod([shape[n] for n in chosen])).tolist()

    assert mesh.groups([f"a{n}" for n in chosen]) == expected
    assert all(grid[tuple(mesh.coords(device).values())] == device for device in range(mesh.size))
