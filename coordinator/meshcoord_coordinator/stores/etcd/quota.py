"""Warns before etcd is full. Compacting it would take the history of its other users too."""

from __future__ import annotations

import contextlib
import http.client
import logging
import ssl
import threading

from prometheus_client.parser import text_string_to_metric_families

from meshcoord_common.rpc.tls import Tls
from meshcoord_coordinator.stores.etcd.url import EtcdUrl
from meshcoord_protocol.text import byte_size

log = logging.getLogger(__name__)

_QUOTA, _SIZE = "etcd_server_quota_backend_bytes", "etcd_mvcc_db_total_size_in_bytes"
_COMPACTIONS = "etcd_debugging_mvcc_db_compaction_keys_total"
_COMPACTED = "etcd_debugging_mvcc_compact_revision"
_ADVICE = "Run it with --auto-compaction-retention=1h or the like"
# We look this often, and sooner once we have written this share of the quota.
_SECONDS, _SHARE = 300.0, 0.02
_FIRST_WARNING = 50


class QuotaWatch:
    def __init__(self, url: EtcdUrl, tls: Tls) -> None:
        self._url, self._tls = url, tls
        self._room = 0.0
        self._warned_at = _FIRST_WARNING - 10
        self._is_due = threading.Event()
        self._is_closed = False
        threading.Thread(target=self._run, daemon=True).start()

    def on_write(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            self._is_due.set()

    def close(self) -> None:
        self._is_closed = True
        self._is_due.set()

    def _run(self) -> None:
        figures = self._read()
        if not (figures.get(_COMPACTED, 0) > 0 or figures.get(_COMPACTIONS)):
            log.warning(
                "as far as we can see, etcd has never been compacted. Once its quota is full, "
                "nothing new is decided. %s, unless it has that already.",
                _ADVICE,
            )
        while not self._is_closed:
            quota = figures.get(_QUOTA) or 2**31
            self._room, percent = _SHARE * quota, int(10 * figures.get(_SIZE, 0) / quota) * 10
            if percent > self._warned_at and percent >= _FIRST_WARNING:
                log.warning(
                    "etcd has used over %d%% of its quota of %s. Once that is full, nothing new is "
                    "decided. %s, and then use `etcdctl defrag`.",
                    *(percent, byte_size(int(quota)), _ADVICE),
                )
            self._warned_at = percent
            self._is_due.wait(_SECONDS)
            self._is_due.clear()
            figures = {} if self._is_closed else self._read() or figures

    def _read(self) -> dict[str, float]:
        """The metrics of the first member that gives them. Its gRPC API doesn't tell the quota."""
        for at in self._url.endpoints:
            connection = http.client.HTTPConnection(at.host, at.port, timeout=5)
            if self._tls:
                context = self._tls.context(ssl.PROTOCOL_TLS_CLIENT)
                connection = http.client.HTTPSConnection(
                    at.host, at.port, timeout=5, context=context
                )
            with (
                contextlib.suppress(OSError, ValueError, http.client.HTTPException),
                contextlib.closing(connection),
            ):
                connection.request("GET", "/metrics")
                families = text_string_to_metric_families(connection.getresponse().read().decode())
                return {each.name: each.value for family in families for each in family.samples}
        return {}
