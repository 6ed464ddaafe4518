"""The sizes past which a request is refused, and the checks that apply them."""

from meshcoord_protocol.errors import UsageError

MAX_HOSTS = 16_384
MAX_DEVICES_PER_HOST = 256
MAX_AXES = 16
MAX_NAME_LENGTH = 128
MAX_MESSAGE_BYTES = 4 * 2**20
MAX_VALUE_BYTES = 2**20
MAX_VALUES = 1000
MAX_TOTAL_VALUE_BYTES = 32 * 2**20
MAX_RESTARTS = 2**31 - 1
MAX_DETAIL_LENGTH = 500
MAX_LAST_CALL = 3600
MAX_BACKOFF = 3600
MAX_OUTPUT_LINES = 48
MAX_TRAITS = 1024
MAX_IPS = 64
# Of one worker's output, as its agent keeps it.
MAX_LOG_BYTES = 2**18
# Small enough that a status never waits long behind one.
LOG_CHUNK_BYTES = 2**16
MAX_PROFILED_STEPS = 20
MAX_LIVE_JOBS = 10_000
MAX_COORDINATORS = 16
MAX_SNAPSHOT_COPIES = 8
# Fields and list items, at every depth. Bytes alone don't bound the work of reading a message.
MAX_MESSAGE_PARTS = 100_000

# The default for how long a host may be out of contact, in seconds.
HOST_TIMEOUT = 10.0
# For a host's --health-check, and for each other round of a check.
HEALTH_CHECK_SECONDS, CHECK_ROUND_SECONDS = 600.0, 120.0


def check_name(what: str, name: str, longest: int = MAX_NAME_LENGTH) -> None:
    """Names are shown on terminals and in logs, so they must be short and printable."""
    if not name.strip():
        raise UsageError(f"{what} is empty.")
    if len(name) > longest:
        raise UsageError(f"{what} has {len(name)} characters; the limit is {longest}.")
    if not name.isprintable():
        raise UsageError(f"{what} {name!r} has a character that can't be printed.")


def check_range(what: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise UsageError(f"{what} is {value}, but must be from {lowest} to {highest}.")


# Half of what their fields hold, which leaves room to count on from one that an agent has named.
MAX_TERM, MAX_GENERATION = 2**63, 2**31
# A stream that is back this soon, as when a proxy recycles it, explains no stall.
BRIEF_OUTAGE_SECONDS = 0.5
