"""What torchrun's --rdzv-conf means here."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import JobSpec
from meshcoord_protocol.limits import HOST_TIMEOUT, MAX_LAST_CALL

ETCD_BACKENDS = ("etcd", "etcd-v2")
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
# Our name for each of the two etcd backends' keys.
_ETCD_KEYS = {key: key for key in ("protocol", "cert", "key", "cacert", "etcd_prefix")}
_ETCD_KEYS |= {"ssl_cert": "cert", "ssl_cert_key": "key", "ca_cert": "cacert"}


@dataclass(frozen=True)
class RdzvConf:
    is_host: bool | None
    # What --rdzv-endpoint names: "tcp", "file" or "etcd".
    store: str
    etcd: Mapping[str, str]
    join_timeout: float
    last_call: float
    # These two are for an embedded coordinator.
    host_timeout: float
    close_timeout: float


def read_rdzv_conf(given: Mapping[str, str], backend: str, say: Callable[[str], None]) -> RdzvConf:
    """`backend` is the one that torchrun would use. A key that it ignores never fails a launch."""
    unread, usual = dict(given), JobSpec()
    has_timeout = backend in ("static", "etcd")

    def number(key: str, default: float = 0) -> float:
        try:
            if 0 <= (value := float(unread.get(key, default))) < math.inf:
                unread.pop(key, None)
                return value
        except ValueError:
            pass
        if (key == "timeout") is has_timeout:
            raise UsageError(
                f"{key} in --rdzv-conf is {given[key]!r}, but must be a number, 0 or more."
            )
        return default

    is_host = unread.get("is_host", "").lower()
    if is_host in (*_YES, *_NO):
        del unread["is_host"]
    elif is_host and backend == "c10d":
        raise UsageError(f"is_host in --rdzv-conf is {is_host!r}, but must be 1 or 0.")
    store, etcd = "tcp", {}
    if backend in ETCD_BACKENDS:
        store = "etcd"
        etcd = {ours: unread.pop(key) for key, ours in _ETCD_KEYS.items() if key in unread}
    elif backend == "c10d":
        store = unread.pop("store_type", store).lower()
        if store not in ("tcp", "file"):
            raise UsageError(f"store_type in --rdzv-conf is {store!r}, but must be tcp or file.")

    # Only the backend's own key can shorten the wait.
    waits = {key: number(key) for key in ("timeout", "join_timeout", "read_timeout")}
    own = waits["timeout" if has_timeout else "join_timeout"] or usual.join_timeout
    heartbeats = 0.0
    if {"keep_alive_interval", "keep_alive_max_attempt"} & set(unread):
        heartbeats = number("keep_alive_interval", 5) * number("keep_alive_max_attempt", 3)
    conf = RdzvConf(
        is_host=is_host in _YES if is_host in (*_YES, *_NO) else None,
        store=store,
        etcd=etcd,
        join_timeout=max(own, *waits.values()),
        last_call=min(number("last_call_timeout", usual.last_call), MAX_LAST_CALL),
        host_timeout=max(heartbeats, number("heartbeat_timeout")) or HOST_TIMEOUT,
        close_timeout=number("close_timeout", HOST_TIMEOUT),
    )
    if unread:
        say(f"in --rdzv-conf, these have no effect: {', '.join(unread)}")
    return conf
