import pytest

from meshcoord_agent.output.traceback_folder import TracebackFolder

FRAMES = b'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    f()\n'
OWN = FRAMES + b"ValueError: bad batch\n"
VICTIMS = FRAMES + b"RuntimeError: Connection closed by peer [10.0.0.1]:5\n"
HANDLING = b"\nDuring handling of the above exception, another exception occurred:\n\n"


def shown(*outputs, pieces=lambda data: [data]):
    folder, out = TracebackFolder(lambda text: f"<{text}>\n".encode()), b""
    for rank, data in enumerate(outputs):
        out += b"".join(folder.feed(rank, rank, piece, 0.0) for piece in pieces(data))
    while folder.deadline is not None:
        out += b"".join(data for _, data in folder.take(folder.deadline))
    return out


def as_torch_prints(rank, text):
    return b"".join(b"[rank%d]: %s" % (rank, line) for line in text.splitlines(keepends=True))


@pytest.mark.parametrize("pieces", [lambda data: [data], lambda data: data.splitlines(True)])
def test_the_cause_is_shown_once_and_all_victims_in_a_line(pieces):
    outputs = [as_torch_prints(n, OWN if n < 3 else VICTIMS) for n in range(64)]
    assert shown(*outputs, pieces=pieces) == outputs[0] + (
        b"<ranks 1-2: the same traceback as rank 0>\n<ranks 3-63: lost a peer at train.py:3>\n"
    )


def test_nothing_but_the_traceback_is_left_out():
    assert shown(b"before\n" + VICTIMS + b"saved\n50%").startswith(b"before\nsaved\n50%<rank 0")


NCCLS = FRAMES + (
    b"torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94\n"
    b"ncclRemoteError: A call failed possibly due to a network error.\n"
    b"Last error:\nsocketProgress: Connection closed by remote peer b<5>\n"
)


@pytest.mark.parametrize("traceback", [VICTIMS, NCCLS], ids=["Gloo", "NCCL"])
def test_a_line_of_the_scripts_stays_though_it_has_torchs_prefix(traceback):
    output = as_torch_prints(0, traceback + b"saved\n")
    assert shown(output) == b"[rank0]: saved\n<rank 0: lost a peer at train.py:3>\n"


@pytest.mark.parametrize(
    "output",
    [
        FRAMES,
        OWN + HANDLING + VICTIMS,
        FRAMES + b"RuntimeError: /gloo/transport/ Timed out\n",
        NCCLS,
    ],
    ids=["cut short", "its own error came first", "a timeout", "handled"],
)
def test_a_traceback_that_may_show_the_cause_stays(output):
    assert shown(output) == output
