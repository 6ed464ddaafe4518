import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord._snapshots.values import memory_copies


@given(st.lists(st.integers(0, 40), max_size=6), st.integers(1, 8))
def test_every_byte_is_copied_once_however_the_threads_share_them(sizes, cores):
    sources = [numpy.arange(1, size + 2, dtype="u1") for size in sizes]
    targets = [numpy.zeros_like(source) for source in sources]
    runs = [
        (t.ctypes.data, s.ctypes.data, len(s) - 1) for t, s in zip(targets, sources, strict=True)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory_copies, "_LEAST_BYTES_EACH", 1)
        patch.setattr("os.sched_getaffinity", lambda _: range(cores))
        memory_copies.copy_all(runs)
    assert [target.tolist() for target in targets] == [[*range(1, n + 1), 0] for n in sizes]
