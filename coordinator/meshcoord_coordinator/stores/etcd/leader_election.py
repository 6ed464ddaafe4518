"""Who leads: the coordinator whose lease holds the leader's key.

It has a thread of its own, so that a large plan or a burst of joins can't cost us the lease.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from aetcd import rpc

from meshcoord_coordinator.stores.etcd.client import EtcdClient
from meshcoord_coordinator.stores.interface import ElectionState
from meshcoord_protocol.errors import Error

LEASE_SECONDS = 3
# Asking again is simpler than a watch, which can fail in silence, and there are few of us.
_ROUND_SECONDS = 0.25
# For one member, so that there is time to try others before the lease runs out.
_CALL_SECONDS = 0.8
# Agents should be looking for a successor by the time that there can be one.
_DOUBT_SECONDS = 2.0
# An event loop that is stuck for this long must not hold on to the lead.
_STUCK_SECONDS = 30.0


class Election:
    def __init__(
        self, etcd: EtcdClient, key: bytes, name: str, hear: Callable[[ElectionState], None]
    ) -> None:
        self._etcd = etcd
        self._key = key
        self._name = name
        self._hear = hear
        self._lease = 0
        self._loop = asyncio.get_running_loop()
        self._loop_seen_at = time.monotonic()
        self._heard: ElectionState | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def resign(self) -> None:
        """Give up the lease, so that a follower needn't wait for it to run out. It blocks."""
        self._closing.set()
        self._thread.join()
        with contextlib.suppress(Error):
            if self._lease:
                self._etcd.revoke(_CALL_SECONDS, self._lease)

    def _run(self) -> None:
        election, confirmed_at = ElectionState(), 0.0
        while not self._closing.is_set():
            try:
                if time.monotonic() - self._loop_seen_at < _STUCK_SECONDS:
                    election, confirmed_at = self._round(), time.monotonic()
            except Error as error:
                # Not being able to see the key is not the same as having lost it.
                if time.monotonic() - confirmed_at > _DOUBT_SECONDS:
                    election = replace(election, trouble=election.trouble or str(error))
            self._loop.call_soon_threadsafe(self._deliver, election)
            self._closing.wait(_ROUND_SECONDS)

    def _deliver(self, election: ElectionState) -> None:
        self._loop_seen_at = time.monotonic()
        if election != self._heard:
            self._heard = election
            self._hear(election)

    def _round(self) -> ElectionState:
        etcd, key = self._etcd, self._key
        if self._lease and not etcd.refresh(_CALL_SECONDS, self._lease):
            self._lease = 0
        found = etcd.range(_CALL_SECONDS, key=key).kvs
        if not found:
            self._lease = self._lease or etcd.grant(LEASE_SECONDS, LEASE_SECONDS)
            claim = {"key": key, "value": self._name.encode(), "lease": self._lease}
            reply = etcd.transact(
                _CALL_SECONDS,
                compare=[rpc.Compare(key=key, target=rpc.Compare.CREATE, create_revision=0)],
                success=[{"request_put": claim}, {"request_range": {"key": key}}],
                failure=[{"request_range": {"key": key}}],
            )
            found = reply.responses[-1].response_range.kvs
        if self._lease and found[0].lease == self._lease:
            return ElectionState(fencing_token=(found[0].create_revision, self._lease))
        return ElectionState(leader=found[0].value.decode(errors="replace"))
