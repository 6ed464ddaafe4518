"""Real exceptions, as a worker reports them and as Python prints them when it can't."""

import os
import sys
import traceback

import pytest

from meshcoord_agent.core.diagnosis.exits import diagnose
from meshcoord_agent.core.diagnosis.tracebacks import MOST_LINES
from meshcoord_agent.core.events import Raised
from meshcoord_hooks.errors import describe

LIBRARY = {}
exec(
    compile(
        "def down(n, f): return again(n - 1, f) if n else f()\ndef again(n, f): return down(n, f)",
        "/env/site-packages/deep/calls.py",
        "exec",
    ),
    LIBRARY,
)


@pytest.fixture(params=["reported", "printed"])
def explain(request):
    def of(function):
        try:
            function()
        except Exception as error:
            if request.param == "reported":
                return diagnose(1, b"", Raised(**describe(error)))
            return diagnose(1, b"a warning\n" + traceback.format_exc().encode())
        raise AssertionError

    return of


def fail(error, cause=None):
    raise error from cause


def caught(function):
    try:
        function()
    except Exception as error:
        return error
    raise AssertionError


def test_a_long_message_keeps_its_start_and_says_how_much_is_left_out(explain):
    lines = "".join(f"\n\tsize mismatch for layer {number}" for number in range(60))
    how = explain(lambda: fail(RuntimeError(f"Error(s) in loading state_dict for Net:{lines}")))
    assert how.detail.endswith("state_dict for Net: size mismatch for layer 0")
    assert how.output[-2:] == ("    size mismatch for layer 10", "... 49 more lines left out")


def test_a_deep_traceback_keeps_the_users_frames_and_marks_the_cut(explain):
    def train_step():
        LIBRARY["down"](50, lambda: 1 / 0)

    how = explain(train_step)
    assert "  ... 101 frames left out, in deep" in how.output
    assert [line for line in how.output if line.endswith("in train_step")]
    assert how.output[-1] == how.detail == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize("wrappers", [1, 2, 30])
def test_the_root_cause_is_kept_under_any_number_of_others(explain, wrappers):
    error = caught(lambda: os.stat("/no/such/shard"))
    for number in range(wrappers - 1):
        error = caught(lambda: fail(KeyError(number), error))  # noqa: B023
    how = explain(lambda: fail(RuntimeError("can't load."), error))
    root = "FileNotFoundError: [Errno 2] No such file or directory: '/no/such/shard'"
    assert how.detail == f"RuntimeError: can't load, caused by {root}"
    assert {root, "RuntimeError: can't load."} <= {*how.output}
    assert len(how.output) <= MOST_LINES


def test_a_lost_peer_under_a_scripts_own_exception_still_makes_a_victim(explain):
    lost = caught(lambda: fail(RuntimeError("Connection closed by peer [10.0.0.1]:5")))
    assert explain(lambda: fail(RuntimeError("step 7 failed"), lost)).lost_peer


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs exception groups")
def test_an_exception_group_shows_what_is_in_it(explain):
    inner = caught(lambda: fail(ValueError("bad shard")))
    how = explain(lambda: fail(ExceptionGroup("loading", [inner])))  # noqa: F821
    assert how.detail.endswith("ValueError: bad shard")


def test_a_syntax_error_shows_its_line(explain):
    how = explain(lambda: compile("x = = 1", "train.py", "exec"))
    assert how.detail == "SyntaxError: invalid syntax"
    assert how.output[-3:-1] == ('  File "train.py", line 1', "    x = = 1")


def handling(first, then):
    try:
        raise first
    except Exception:
        then()


@pytest.mark.parametrize(("own", "is_victim"), [(KeyError("lr"), False), (StopIteration(), True)])
def test_a_peer_that_is_lost_in_a_finally_does_not_hide_the_scripts_error(explain, own, is_victim):
    def barrier():
        raise RuntimeError("[/gloo/transport/] Timed out")

    how = explain(lambda: handling(own, barrier))
    assert (how.lost_peer, how.detail == "KeyError: 'lr'") == (is_victim, not is_victim)


def test_the_stated_cause_outranks_an_earlier_exception_that_was_handled(explain):
    missing = caught(lambda: handling(ImportError("fast"), lambda: os.stat("/no/such/shard")))
    how = explain(lambda: fail(RuntimeError("load failed"), missing))
    assert how.detail.startswith("RuntimeError: load failed, caused by FileNotFoundError")


def test_a_message_may_begin_on_its_second_line_and_hold_a_table(explain):
    how = explain(lambda: fail(ImportError("\nIt needs timm.\n  | name | version |")))
    assert (how.detail, how.output[-1]) == ("ImportError: It needs timm.", "  | name | version |")
