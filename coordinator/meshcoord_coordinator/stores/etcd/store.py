"""A store in etcd, which several coordinators can share. Its keys begin with the URL's prefix:

leader        who leads, under its lease. The mandate is that lease and the key's create revision.
serial        empty, and rewritten by every transaction
data/KEY      the first MiB of an entry, with any more under data/KEY\\0N
batch/N       a commit that is too large for one transaction, while it is being applied
batch/ready   empty. Once it is there, the batch counts as committed.
"""

from __future__ import annotations

import asyncio
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aetcd import rpc
from google.protobuf.message import DecodeError

from meshcoord_common.rpc.tls import Tls
from meshcoord_coordinator.stores.etcd.client import EtcdClient
from meshcoord_coordinator.stores.etcd.leader_election import Election
from meshcoord_coordinator.stores.etcd.quota import QuotaWatch
from meshcoord_coordinator.stores.etcd.url import EtcdUrl
from meshcoord_coordinator.stores.interface import (
    ElectionState,
    FencingToken,
    LeadershipLost,
    Writes,
)
from meshcoord_protocol.errors import Unavailable, UsageError

T = TypeVar("T")
# One of etcd's RequestOp.
Op = Any

# etcd's defaults are 128 operations and 1.5 MiB a request.
_MOST_OPS, _MOST_BYTES, _PIECE_BYTES = 127, 1_200_000, 2**20
_KEYS_PER_PAGE = 1000
_CALL_SECONDS = 5.0


class EtcdStore:
    def __init__(self, url: EtcdUrl, tls: Tls) -> None:
        self._url = url
        self._etcd = EtcdClient(url, tls)
        self._leader, self._serial, self._data, self._batch = (
            f"/{url.prefix}/{name}".encode() for name in ("leader", "serial", "data/", "batch/")
        )
        self._tls = tls
        self._election: Election | None = None
        self._quota: QuotaWatch | None = None
        # The rest belongs to this one thread, which keeps the calls in order.
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._last_revision = 0
        # For each entry that has ever had more than one piece, the most that it has had.
        self._pieces: dict[str, int] = {}
        self._unapplied: Sequence[Op] = ()

    def __str__(self) -> str:
        return str(self._url)

    def campaign(self, name: str, hear: Callable[[ElectionState], None]) -> None:
        self._election = Election(self._etcd, self._leader, name, hear)
        self._quota = self._quota or QuotaWatch(self._url, self._tls)

    async def load(self) -> dict[str, bytes]:
        return await self._in_thread(self._load)

    async def commit(self, writes: Writes, fencing_token: FencingToken) -> None:
        try:
            await self._in_thread(lambda: self._commit(writes, fencing_token))
        except UsageError as refusal:  # It worked before, so someone may yet put it right.
            raise Unavailable(str(refusal).partition(".\n")[0]) from None

    async def close(self) -> None:
        if self._election:
            await asyncio.to_thread(self._election.resign)
        if self._quota:
            self._quota.close()
        self._etcd.close()
        self._thread.shutdown(wait=False)

    async def _in_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)

    def _load(self) -> dict[str, bytes]:
        serial = self._etcd.range(_CALL_SECONDS, key=self._serial)
        revision = serial.header.revision
        self._last_revision = serial.kvs[0].mod_revision if serial.kvs else 0
        stored, batch = self._read(self._data, revision), self._read(self._batch, revision)
        self._unapplied = ()
        if batch.pop(self._batch + b"ready", None) is not None:
            self._unapplied = self._unpack(b"".join(batch.values()))
        for op in self._unapplied:
            if op.HasField("request_put"):
                stored[op.request_put.key] = op.request_put.value
            else:
                stored.pop(op.request_delete_range.key, None)

        pieces: dict[str, list[bytes]] = defaultdict(list)
        for key in sorted(stored):
            name = key.removeprefix(self._data).partition(b"\0")[0]
            pieces[name.decode(errors="replace")].append(stored[key])
        self._pieces = {name: len(parts) for name, parts in pieces.items() if len(parts) > 1}
        return {name: b"".join(parts) for name, parts in pieces.items()}

    def _read(self, prefix: bytes, revision: int) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        where = {"range_end": _end_of(prefix), "revision": revision, "limit": _KEYS_PER_PAGE}
        while True:
            start = next(reversed(found)) + b"\0" if found else prefix
            page = self._etcd.range(4 * _CALL_SECONDS, key=start, **where)
            found |= {entry.key: entry.value for entry in page.kvs}
            if not page.more:
                return found

    def _unpack(self, batch: bytes) -> Sequence[Op]:
        try:
            return list(rpc.TxnRequest.FromString(zlib.decompress(batch)).success)
        except (zlib.error, DecodeError):
            raise UsageError(f"can't use the store {self}: it is damaged.") from None

    def _commit(self, writes: Writes, fencing_token: FencingToken) -> None:
        self._apply_batch(fencing_token)
        ops = [op for name, value in writes.items() for op in self._ops_for(name, value)]
        if len(list(_in_transactions(ops))) <= 1:
            self._transact(ops, fencing_token)
        else:
            packed = zlib.compress(rpc.TxnRequest(success=ops).SerializeToString(), 1)
            self._transact([_delete_all(self._batch)], fencing_token)
            for number, piece in enumerate(_split(packed)):
                self._transact([_put(self._batch + b"%06d" % number, piece)], fencing_token)
            # From here on we may not know whether it is committed, so we must see to it that it is.
            self._unapplied = ops
            self._apply_batch(fencing_token)
        for name in [name for name in self._pieces if writes.get(name, b"") is None]:
            del self._pieces[name]

    def _apply_batch(self, fencing_token: FencingToken) -> None:
        if self._unapplied:
            ready = _put(self._batch + b"ready", b"")
            # If this batch has gone, an earlier try got to its end and we didn't hear.
            if self._etcd.range(_CALL_SECONDS, key=self._batch + b"000000", count_only=True).count:
                for ops in (
                    [ready],
                    *_in_transactions(self._unapplied),
                    [_delete_all(self._batch)],
                ):
                    self._transact(ops, fencing_token)
            self._unapplied = ()

    def _ops_for(self, name: str, value: bytes | None) -> Iterator[Op]:
        pieces = [] if value is None else _split(value)
        if len(pieces) > self._pieces.get(name, 1):
            self._pieces[name] = len(pieces)
        for number in range(self._pieces.get(name, 1)):
            key = self._data + name.encode() + (b"\0%06d" % number if number else b"")
            is_used = number < len(pieces)
            yield (
                _put(key, pieces[number])
                if is_used
                else rpc.RequestOp(request_delete_range={"key": key})
            )

    def _transact(self, ops: Sequence[Op], fencing_token: FencingToken) -> None:
        """The leader's key fences off an earlier leader. The serial fences off an earlier try of
        our own, which timed out and may still be on its way."""
        created, lease = fencing_token
        while True:
            reply = self._etcd.transact(
                _CALL_SECONDS,
                compare=[
                    rpc.Compare(
                        key=self._leader, target=rpc.Compare.CREATE, create_revision=created
                    ),
                    rpc.Compare(key=self._leader, target=rpc.Compare.LEASE, lease=lease),
                    rpc.Compare(
                        key=self._serial, target=rpc.Compare.MOD, mod_revision=self._last_revision
                    ),
                ],
                success=[*ops, _put(self._serial, b"")],
                failure=[{"request_range": {"key": key}} for key in (self._leader, self._serial)],
            )
            if reply.succeeded:
                self._last_revision = reply.header.revision
                if self._quota:
                    self._quota.on_write(sum(op.ByteSize() for op in ops))
                return
            leader, serial = (each.response_range.kvs for each in reply.responses)
            if not leader or (leader[0].create_revision, leader[0].lease) != fencing_token:
                raise LeadershipLost(f"we no longer lead on {self}")
            if not serial or serial[0].mod_revision < self._last_revision:
                raise LeadershipLost(f"{self} has lost some of what we wrote")
            self._last_revision = serial[0].mod_revision


def _put(key: bytes, value: bytes) -> Op:
    return rpc.RequestOp(request_put={"key": key, "value": value})


def _delete_all(prefix: bytes) -> Op:
    return rpc.RequestOp(request_delete_range={"key": prefix, "range_end": _end_of(prefix)})


def _end_of(prefix: bytes) -> bytes:
    return prefix[:-1] + bytes([prefix[-1] + 1])


def _split(value: bytes) -> list[bytes]:
    return [value[at : at + _PIECE_BYTES] for at in range(0, len(value) or 1, _PIECE_BYTES)]


def _in_transactions(ops: Sequence[Op]) -> Iterator[list[Op]]:
    some: list[Op] = []
    size = 0
    for op in ops:
        if len(some) == _MOST_OPS or size + op.ByteSize() > _MOST_BYTES:
            yield some
            some, size = [], 0
        some.append(op)
        size += op.ByteSize()
    yield some
