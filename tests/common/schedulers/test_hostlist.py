import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_common.schedulers.hostlist import expand
from meshcoord_protocol.errors import UsageError


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n[08-10]", "n08 n09 n10"),
        ("n[8-10,3],login", "n8 n9 n10 n3 login"),
        ("r[0-1]n[0-1]-ib", "r0n0-ib r0n1-ib r1n0-ib r1n1-ib"),
        ("a b\tc,\nd.x", "a b c d.x"),
    ],
)
def test_hostlists(text, names):
    assert expand(text, "it") == names.split()


@pytest.mark.parametrize(
    "text", ["", "n[1", "n]", "n[]", "n[3-1]", "n[a]", "n[[1]]", "n[0-999][0-999]"]
)
def test_a_bad_hostlist_is_shown_the_right_form(text):
    with pytest.raises(UsageError, match=r"^LIST is .* Write it like"):
        expand(text, "LIST")


@given(st.text("n[]-,01 "))
def test_any_text_is_a_hostlist_of_plain_names_or_is_refused(text):
    try:
        names = expand(text, "it")
    except UsageError:
        return
    assert expand(",".join(names), "it") == names
