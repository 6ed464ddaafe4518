import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_common.schedulers.hostlist import expand
from meshcoord_protocol.text import did_you_mean, folded


@pytest.mark.parametrize(
    ("names", "text"),
    [
        ([f"node{n:03}" for n in range(1, 513)], "node[001-512]"),
        (["n10", "n9", "n8", "login", "n12"], "login, n[8-10,12]"),
        (["gpu7-ib"], "gpu7-ib"),
        (["n1", "n01", "n02"], "n1, n[01-02]"),
        ([f"n{n}" for n in range(0, 40, 2)], "n[0,2,4,6,8,10,12,14] and 12 more"),
    ],
)
def test_names_are_folded_into_ranges(names, text):
    assert folded(names) == text


@given(
    st.sets(
        st.from_regex(r"[ab]?[01]{0,3}[-.]?[ab19]{1,2}", fullmatch=True), min_size=1, max_size=8
    )
)
def test_slurm_would_unfold_them_to_the_same(names):
    assert sorted(expand(folded(names), "it")) == sorted(names)


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("gtp", "Did you mean gpt?"),
        ("GPT", "Did you mean gpt?"),
        ("4711", "Did you mean ada-slurm-4711.0?"),
        ("x", ""),
    ],
)
def test_a_mistyped_name_gets_the_nearest(typed, hint):
    assert did_you_mean(typed, ["gpt", "ada-slurm-4711.0"], "") == hint
