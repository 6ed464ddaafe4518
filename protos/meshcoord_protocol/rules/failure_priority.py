"""Which of two failures is the cause. The agent asks within a host, the coordinator across them."""

from meshcoord_protocol.failure import Failure, FailureKind

_LIKELIEST_FIRST = (
    FailureKind.HOST_LOST,
    # A hang is declared only while nothing has failed, so what fails later is its doing.
    FailureKind.HANG,
    FailureKind.OOM,
    FailureKind.INIT,
    FailureKind.SIGNAL,
    FailureKind.EXCEPTION,
    FailureKind.EXIT,
)


def likelier_cause(earlier: Failure | None, later: Failure) -> Failure:
    """Order of arrival only breaks ties: a dying rank's peers often fail before it has exited."""
    if earlier is None or earlier.generation != later.generation:
        return later
    return min(earlier, later, key=_unlikeliness)


def _unlikeliness(failure: Failure) -> tuple[bool, bool, int]:
    # A worker that ran out of time to stop may have been waiting for one that had failed.
    return failure.lost_peer, failure.cut_short, _LIKELIEST_FIRST.index(failure.kind)
