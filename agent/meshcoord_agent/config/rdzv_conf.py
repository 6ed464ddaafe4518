"""What torchrun's --rdzv-conf means here."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import JobSpec
from meshcoord_protocol.limits import HOST_TIMEOUT

_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")


@dataclass(frozen=True)
class RdzvConf:
    is_host: bool | None
    join_timeout: float
    last_call: float
    # These two are for an embedded coordinator.
    host_timeout: float
    close_timeout: float


def read_rdzv_conf(given: Mapping[str, str], say: Callable[[str], None]) -> RdzvConf:
    unread = dict(given)

    def number(key: str, default: float) -> float:
        text = unread.pop(key, str(default))
        try:
            if 0 <= (value := float(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise UsageError(f"{key} in --rdzv-conf is {text!r}, but must be a number.")

    is_host = unread.pop("is_host", "").lower()
    if is_host not in ("", *_YES, *_NO):
        raise UsageError(f"is_host in --rdzv-conf is {is_host!r}, but must be 1 or 0.")
    usual = JobSpec()
    # torchrun waits `timeout` under the static backend, and `read_timeout` for the endpoint.
    joining = number("join_timeout", 0), number("timeout", 0)
    heartbeats = 0.0
    if {"keep_alive_interval", "keep_alive_max_attempt"} & set(unread):
        heartbeats = number("keep_alive_interval", 5) * number("keep_alive_max_attempt", 3)
    conf = RdzvConf(
        is_host=is_host in _YES if is_host else None,
        join_timeout=max(max(joining) or usual.join_timeout, number("read_timeout", 0)),
        last_call=number("last_call_timeout", usual.last_call),
        host_timeout=max(heartbeats, number("heartbeat_timeout", 0)) or HOST_TIMEOUT,
        close_timeout=number("close_timeout", HOST_TIMEOUT),
    )
    if unread:
        say(f"in --rdzv-conf, these have no effect: {', '.join(unread)}")
    return conf
