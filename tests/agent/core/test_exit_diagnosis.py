import pytest
from hypothesis import given

from meshcoord_agent.core import exit_diagnosis
from meshcoord_agent.core.exit_diagnosis import diagnose
from meshcoord_protocol.failure import FailureKind
from tests.support.fuzzing import made_of

CHAINED = b"""\
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 2, in <module>
[rank1]: KeyError: 'x'

[rank1]: During handling of the above exception, another exception occurred:

[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 4, in <module>
[rank1]:     raise ValueError("bad \xff batch")
[rank1]: \x1b[1;35mValueError\x1b[0m: bad\x07batch
a warning at exit
"""
IGNORED = b"Exception ignored in: <x>\nTraceback (most recent call last):\n  File\nTypeError: y\n"
DOWNLOAD = b"Traceback (most recent call last):\n  File\nOSError: Connection reset by peer\n"
VICTIM = b"Traceback (most recent call last):\n  File\nRuntimeError: [/gloo/transport/]\n"


@pytest.mark.parametrize(
    ("status", "stderr", "expected"),
    [
        (1, CHAINED, ("exception", "ValueError: bad batch", 1, False)),
        (1, VICTIM, ("exception", "RuntimeError: [/gloo/transport/]", 1, True)),
        (1, CHAINED + IGNORED, ("exception", "ValueError: bad batch", 1, False)),
        (1, DOWNLOAD, ("exception", "OSError: Connection reset by peer", 1, False)),
        (1, CHAINED + b"more training\n" * 50, ("exit", "code 1", 1, False)),
        (1, b"giving up\n", ("exit", "code 1", 1, False)),
        (7, CHAINED, ("exit", "code 7", 7, False)),
        (-9, VICTIM, ("signal", "SIGKILL", 137, False)),
        (-6, b"what(): NCCL: remote process exited", ("signal", "SIGABRT", 134, True)),
    ],
)
def test_a_failure_is_read_from_the_status_and_the_last_output(status, stderr, expected):
    how = diagnose(status, stderr)
    assert (how.kind, how.detail, how.exit_code, how.lost_peer) == expected


@given(made_of("Traceback (most recent call last):\n", "  File", "\n", "\r", "E: x", "\x1b[1m"))
def test_any_last_output_is_made_printable(text):
    output = text.encode()
    assert exit_diagnosis.diagnose(1, output).detail.isprintable()
    lines = exit_diagnosis.last_lines(output, output, FailureKind.EXCEPTION)
    assert all(line.isprintable() for line in lines)
