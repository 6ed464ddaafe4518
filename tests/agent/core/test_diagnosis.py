import pytest
from hypothesis import given

from meshcoord_agent.core.diagnosis import exits
from meshcoord_agent.core.diagnosis.exits import diagnose
from meshcoord_agent.core.events import OutputCollected, Raised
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
BOTH = "ValueError: bad batch, while handling KeyError: 'x'"
IGNORED = b"Exception ignored in: <x>\nTraceback (most recent call last):\n  File\nTypeError: y\n"
DOWNLOAD = b"Traceback (most recent call last):\n  File\nOSError: Connection reset by peer\n"
VICTIM = b"Traceback (most recent call last):\n  File\nRuntimeError: [/gloo/transport/]\n"


@pytest.mark.parametrize(
    ("status", "stderr", "expected"),
    [
        (1, CHAINED, ("exception", BOTH, 1, False)),
        (1, VICTIM, ("exception", "RuntimeError: [/gloo/transport/]", 1, True)),
        (1, CHAINED + IGNORED, ("exception", BOTH, 1, False)),
        (1, DOWNLOAD, ("exception", "OSError: Connection reset by peer", 1, False)),
        (1, CHAINED + b"more training\n" * 50, ("exit", "code 1", 1, False)),
        (1, b"giving up\n", ("exit", "code 1", 1, False)),
        (7, CHAINED, ("exit", "code 7", 7, False)),
        (-9, VICTIM, ("signal", "SIGKILL", 137, False)),
        (
            -6,
            b"what(): NCCL: remote process exited",
            ("signal", "SIGABRT: NCCL: remote process exited", 134, True),
        ),
    ],
)
def test_a_failure_is_read_from_the_status_and_the_last_output(status, stderr, expected):
    how = diagnose(status, stderr)
    assert (how.kind, how.detail, how.exit_code, how.lost_peer) == expected


@given(made_of("Traceback (most recent call last):\n", "  File", "\n", "\r", "E: x", "\x1b[1m"))
def test_any_last_output_is_made_printable(text):
    output = text.encode()
    assert diagnose(1, output).detail.isprintable()
    for raised in (None, Raised("E: x", traceback=text)):
        how = exits.explain_exit(1, OutputCollected(0, 1, stdout=output, stderr=output), raised)
        assert all(line.isprintable() for line in (how.detail, *how.output))


def watchdog_abort(error):
    """In the shape that NCCL's watchdog leaves: the error twice, each with C++ frames."""
    frames = "".join(f"frame #{n}: c10::f() + 0x56 (0x7f in libc10.so)\n" for n in range(40))
    told = (
        f"[PG ID 0 Rank 1] Process group watchdog thread terminated with exception: {error}\n"
        f"Exception raised from check at CUDAException.cpp:43 (most recent call first):\n{frames}"
    )
    terminate = "terminate called after throwing an instance of 'c10::DistBackendError'\n"
    return f"[rank1]:[E817 17:40:34.2 a.cpp:1] {told}{terminate}  what():  {told}".encode()


@pytest.mark.parametrize("status", [-6, 134], ids=["direct", "behind a shell"])
@pytest.mark.parametrize(
    ("error", "hardware", "lost_peer"),
    [
        ("CUDA error: uncorrectable ECC error encountered", True, False),
        ("CUDA error: uncorrectable NVLink error detected during the execution", True, False),
        ("CUDA error: an illegal memory access was encountered", False, False),
        ("CUDA error: device-side assert triggered", False, False),
        (
            "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
            True,
            True,
        ),
        ("NCCL communicator was aborted on rank 1.", False, True),
        ("an error that is in no table", False, False),
    ],
)
def test_an_abort_carries_its_error_and_whose_fault_it_is(status, error, hardware, lost_peer):
    output = OutputCollected(0, status, stderr=watchdog_abort(error))
    how = exits.explain_exit(status, output, None)
    assert how.detail == f"{'SIGABRT' if status < 0 else 'code 134'}: {error}"
    assert (how.hardware, how.lost_peer) == (hardware, lost_peer)
    assert not [line for line in how.output if "frame #" in line]


@pytest.mark.parametrize(
    ("line", "hardware", "lost_peer"),
    [
        ("HW Exception by GPU node-2 (Agent handle: 0x1) reason :ECC", True, False),
        ("Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x2.", False, False),
        (
            "Terminating because an anomalous TPUworker process is detected: SLICE_FAILURE",
            False,
            True,
        ),
    ],
)
def test_the_aborts_of_other_runtimes(line, hardware, lost_peer):
    how = diagnose(-6, f"F0511 18:18:50.7 915 a.cc:3] {line}\n    @   0x7f  (unknown)\n".encode())
    assert (how.detail, how.hardware, how.lost_peer) == (f"SIGABRT: {line}", hardware, lost_peer)


def test_a_devices_own_error_outranks_what_nccl_makes_of_it():
    ecc = "Cuda failure 'uncorrectable ECC error encountered'"
    told = f"RuntimeError: NCCL communicator was aborted on rank 1.\nLast error:\n{ecc}\n"
    how = diagnose(1, b"Traceback (most recent call last):\n  File\n" + told.encode())
    assert (how.detail.endswith(ecc), how.hardware, how.lost_peer) == (True, True, False)


def test_an_abort_in_a_failed_scripts_teardown_hides_nothing():
    how = diagnose(-6, b"terminate called", Raised("ValueError: bad", is_uncaught=True))
    assert (how.kind, how.detail, how.exit_code) == ("exception", "ValueError: bad", 1)


def raising(exception, before=""):
    return f"{before}Traceback (most recent call last):\n  File\n{exception}\n".encode()


NOT_UP = "Error 802: system not yet initialized"
NCCL_ERROR = "DistBackendError: NCCL error, unhandled error\nLast error:\n"


@pytest.mark.parametrize(
    ("status", "stderr", "ending", "hardware", "lost_peer"),
    [
        (1, raising(f"RuntimeError: {NOT_UP}"), NOT_UP, True, False),
        (1, raising("RuntimeError: the log system not yet initialized"), "ized", False, False),
        (1, raising("KeyError: 1", f"UserWarning: {NOT_UP}\n"), "KeyError: 1", False, False),
        (
            1,
            raising("E: ncclRemoteError", "an illegal memory access was encountered. Ignoring\n"),
            "ncclRemoteError",
            False,
            True,
        ),
        (
            -6,
            b"DistNetworkError, retrying\n  what():  CUDA error: unknown",
            "unknown",
            False,
            False,
        ),
        (1, raising(f"{NCCL_ERROR}Cuda failure 2 'out of memory'"), "memory'", False, False),
        (1, raising(f"{NCCL_ERROR}socketPollConnect: Connection refused"), "refused", False, True),
        (
            1,
            raising(f"{NCCL_ERROR}connect to a<1> failed : Connection refused"),
            "refused",
            False,
            True,
        ),
    ],
)
def test_only_the_error_that_ended_it_counts(status, stderr, ending, hardware, lost_peer):
    how = diagnose(status, stderr)
    assert (how.detail.endswith(ending), how.hardware, how.lost_peer) == (True, hardware, lost_peer)


ABORTING = "[rank0]:[E101 02:00:00.1 Group.cpp:1] [TC][rank=0] Aborting process on rank 0"
ASYNC_ERROR = "[E101 02:00:00.1 Utils.cpp:1] nccl hit async error on rank 0: "
REMOTE = "remote process exited or there was a network error"


@pytest.mark.parametrize(
    ("status", "stderr", "lost_peer", "timed_out"),
    [
        (
            -6,
            f"{ABORTING} due to timeout - timeout watchdog detected operation timeout",
            True,
            True,
        ),
        (-6, f"{ABORTING} due to timeout - collective operation timed out", True, True),
        (-6, f"{ABORTING} due to error - nccl hit async error: {REMOTE}", True, False),
        (-6, f"{ASYNC_ERROR}{REMOTE}\n{ABORTING} due to error - timeout watchdog", True, False),
        (-6, f"{ABORTING} due to error - timeout watchdog detected operation error", False, False),
        (1, "DistBackendError: NCCL operation timed out", True, True),
        (1, f"RuntimeError: NCCL AllReduce failed: {REMOTE} \nNCCL Last Error: ", True, False),
        (1, "RuntimeError: NCCL communicator was aborted after a previous error", True, False),
        (1, "TimeoutError: the dataset's server timed out", False, False),
    ],
)
def test_the_new_nccls_errors(status, stderr, lost_peer, timed_out):
    """The texts are those in torch 2.16's libtorch_cuda.so."""
    how = diagnose(status, raising(stderr) if status == 1 else stderr.encode())
    assert (how.lost_peer, how.timed_out) == (lost_peer, timed_out)
    assert how.detail != "SIGABRT"


WARNED = b"""\
/lib/x.py:12: FutureWarning: this will change
  warnings.warn(
[W1229 21:00:00.1 socket.cpp:1] Warning: no name
loading shard 3
"""


@pytest.mark.parametrize(
    ("status", "shown"), [(-9, ("step 7",)), (-11, ("step 7", "loading shard 3"))]
)
def test_old_warnings_are_no_part_of_a_signals_verdict(status, shown):
    output = OutputCollected(0, status, stdout=b"step 7\n", stderr=WARNED)
    assert exits.explain_exit(status, output, None).output == shown
