"""Which of two failures is the cause. The agent asks within a host, the coordinator across them."""

import signal

from meshcoord_protocol.errors import exit_code_for_signal
from meshcoord_protocol.failure import Failure, FailureKind

_WORKERS_OWN = (FailureKind.SIGNAL, FailureKind.EXCEPTION, FailureKind.EXIT)
_LIKELIEST_FIRST = (
    FailureKind.HOST_LOST,
    # A hang is declared only while nothing has failed, so what fails later is its doing.
    FailureKind.HANG,
    FailureKind.OOM,
    FailureKind.INIT,
    *_WORKERS_OWN,
)


def likelier_cause(earlier: Failure | None, later: Failure) -> Failure:
    """Order of arrival only breaks ties: a dying rank's peers often fail before it has exited."""
    if earlier is None or earlier.generation != later.generation:
        return later
    return min(earlier, later, key=_unlikeliness)


def _unlikeliness(failure: Failure) -> tuple[bool, bool, bool, int, bool]:
    kind = failure.kind
    if kind in _WORKERS_OWN and failure.hardware:
        kind = _WORKERS_OWN[0]
    elif kind is FailureKind.SIGNAL and failure.exit_code == exit_code_for_signal(signal.SIGABRT):
        kind = FailureKind.EXCEPTION  # It is how C++ ends on one, a victim's too.
    return (
        failure.lost_peer,
        # A worker that ran out of time to stop may have been waiting for one that had failed.
        failure.cut_short,
        # A worker that times out closes its connections, and its peers may tell of that first.
        not (failure.timed_out or failure.hardware) and failure.lost_peer,
        _LIKELIEST_FIRST.index(kind),
        not failure.hardware,
    )
