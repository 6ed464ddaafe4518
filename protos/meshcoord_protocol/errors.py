"""Errors, typed by what the caller can do about them, and the exit codes that go with them."""

from collections.abc import Sequence

EXIT_SUCCEEDED = 0
EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_STOPPED = 3


def exit_code_for_signal(signum: int) -> int:
    return 128 + signum


class Error(Exception):
    """The base of every meshcoord error. Its message is complete without a traceback."""

    exit_code = EXIT_FAILED
    # A restart would only bring it again, so a worker that it ends isn't restarted.
    _is_permanent = False


class UsageError(Error):
    """The request is wrong, and will fail again until it is changed."""

    exit_code = EXIT_USAGE


class HostRefused(UsageError):
    """This host can't take part, as when it lacks a device. Another host might."""


class Unauthenticated(UsageError):
    """The coordinator wants a token that we don't have."""


class NotFound(UsageError):
    """The coordinator has no such job."""


class Unavailable(Error):
    """The coordinator, its store or the agent can't be reached. A later try may work."""


class NotYet(Unavailable):
    """It is the coordinator itself that says so."""


class OutcomeUnknown(Unavailable):
    """This host's workers exited with 0, and no coordinator could say whether the others' did."""


class BarrierTimeout(Error, TimeoutError):
    """Some ranks did not reach a barrier in time, or never can. `missing` lists them."""

    def __init__(self, message: str, missing: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


class Disagreement(Error):
    """Ranks hold different values. `ranks` is the minority, and `keys` says where they differ."""

    def __init__(self, message: str, ranks: Sequence[int] = (), keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
        self.keys = list(keys)


class DecisionFailed(Error):
    """The function that was to decide a value raised on rank 0. Nothing was stored."""


class ShardingMismatch(Error):
    """A tensor isn't as it was pinned, and can't be made so."""


class SnapshotMismatch(UsageError):
    """The job's snapshot doesn't fit the script's state. Left uncaught, it ends the job."""

    _is_permanent = True


class UnsupportedState(UsageError):
    """The script's state holds something that a snapshot can't keep."""

    _is_permanent = True


class WorkerFailed(Error):
    """A launched function failed. `rank` is the first to do so, or None if no one rank did."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
