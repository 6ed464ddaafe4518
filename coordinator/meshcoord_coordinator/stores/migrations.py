"""Records of store format 1, in today's form.

A record is rewritten only when it changes, so a store of a later format may still hold them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from meshcoord_protocol import codec
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Host
from meshcoord_protocol.storage import Ending, EndingFlags, Plan, Record


def upgraded(record: Record, stored: bytes, plan: Plan | None, hosts: Mapping[str, Host]) -> Record:
    """It changes nothing in a record of today's."""
    planned = (hosts[name] for name in (plan.host_ranks if plan else ()) if name in hosts)
    record = replace(
        record,
        ending=record.ending or _ending(record, codec.from_bytes(EndingFlags, stored)),
        strict=record.strict or any(host.strict for host in planned),
    )
    verdict, cause = record.verdict, record.cause
    is_lost = cause and cause.kind is FailureKind.HOST_LOST
    # Before there was `preempted`, only this text was stored.
    if verdict and cause and is_lost and cause.detail == "its agent was signalled":
        return replace(record, verdict=replace(verdict, cause=replace(cause, preempted=True)))
    return record


def _ending(record: Record, flags: EndingFlags) -> Ending | None:
    if record.stop_reason:
        return Ending.STOP
    if flags.planned:
        return Ending.SIGTERM if flags.signalled else Ending.RESTART
    return Ending.FAILURE if record.halt else None
