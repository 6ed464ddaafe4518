from hypothesis import given
from hypothesis import strategies as st

from meshcoord_agent.output.line_merger import LineMerger


def write(merger, writer, data, now=0.0):
    merger.feed(writer, data)
    return merger.take(now)


def test_a_prompt_shows_at_once_and_others_wait_for_its_line():
    merger = LineMerger()
    assert write(merger, "a", b"name? ") == b"name? "
    assert write(merger, "b", b"hello\n") == b""
    assert write(merger, "a", b"x\nmore") == b"x\nhello\nmore"


def test_a_line_that_never_ends_holds_no_one_up_for_long():
    merger = LineMerger()
    write(merger, "a", b"...")
    write(merger, "b", b"hello\n")
    assert write(merger, "a", b".", now=0.5) == b"."
    assert merger.take(merger.deadline) == b"\nhello\n"


def test_progress_bars_share_a_line_and_give_way_to_text():
    merger = LineMerger()
    write(merger, "a", b"\r10%")
    write(merger, "b", b"\r20%")
    assert merger.take(0.1) == b"\r20%"
    write(merger, "a", b"done\n", now=0.1)
    assert merger.take(0.2) == b"\ndone\n"


def test_a_dead_writers_last_line_is_ended_only_if_something_follows():
    merger = LineMerger()
    write(merger, "a", b"last")
    merger.close("a")
    assert merger.take(0) == b""
    assert write(merger, "b", b"next\n") == b"\nnext\n"


@given(st.lists(st.binary()))
def test_one_writers_bytes_pass_unchanged(chunks):
    merger = LineMerger()
    assert [write(merger, "a", chunk) for chunk in chunks] == chunks


@given(st.lists(st.tuples(st.sampled_from("abc"), st.text("x\n"))))
def test_lines_stay_whole_and_in_order_however_they_are_cut(writes):
    merger = LineMerger()
    writes = [
        (w, text.replace("x", w).encode()) for w, text in [*writes, *((w, "x\n") for w in "abc")]
    ]
    lines = b"".join(write(merger, *each) for each in writes).split()
    for writer in "abc":
        own = b"".join(data for who, data in writes if who == writer).split()
        assert [line for line in lines if writer.encode() in line] == own
