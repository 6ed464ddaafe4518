"""The keys of a store, and what each holds.

format                the format version, in decimal
term                  the latest term, in decimal
run/ID/record         Record
run/ID/plan           Plan
run/ID/host/HOST      Host
run/ID/event/NUMBER   Event
run/ID/chapter/NUMBER Chapter
run/ID/value/NAME     a decided value, as JSON

Each value of a run begins with the CRC-32 of the rest, in four big-endian bytes.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from meshcoord_coordinator.stores import migrations
from meshcoord_coordinator.stores.interface import FencingToken, Store, Writes
from meshcoord_protocol import codec
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Host
from meshcoord_protocol.operator import Chapter, Event
from meshcoord_protocol.storage import Plan, Record

FORMAT_VERSION = 2


@dataclass
class StoredRun:
    record: Record
    plan: Plan | None = None
    hosts: dict[str, Host] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    values: dict[str, bytes] = field(default_factory=dict)
    chapters: list[Chapter] = field(default_factory=list)


async def read(store: Store) -> tuple[int, list[StoredRun]]:
    """A store's latest term, and its runs, oldest first. Raises UsageError if it can't be used."""
    entries = await store.load()
    try:
        version = int(entries["format"]) if entries else FORMAT_VERSION
        if version <= FORMAT_VERSION:
            return int(entries.get("term", 0)), read_runs(entries)
        why = f"it has format {version}, and this meshcoord reads up to {FORMAT_VERSION}.\nUpgrade"
    except (UsageError, KeyError, ValueError) as error:
        what = (
            str(error).rstrip(".") if isinstance(error, UsageError) else "a key is bad or missing"
        )
        why = f"it is damaged: {what}.\nRestore it from a backup"
    raise UsageError(f"can't use the store {store}: {why}, or choose another with --store.")


async def begin_term(store: Store, fencing_token: FencingToken) -> tuple[int, list[StoredRun]]:
    """Take over a store: the new term, and its runs. A refusal writes nothing."""
    term, runs = await read(store)
    await store.commit(term_writes(term + 1), fencing_token)
    return term + 1, runs


def term_writes(term: int) -> Writes:
    return {"format": b"%d" % FORMAT_VERSION, "term": b"%d" % term}


def writes(
    run_id: str,
    record: Record | None = None,
    plan: Plan | None = None,
    hosts: Mapping[str, Host | None] | None = None,
    events: Iterable[Event] = (),
    values: Mapping[str, bytes] | None = None,
    chapters: Mapping[int, Chapter | None] | None = None,
) -> Writes:
    """Store the parts of a run that are given. A host or chapter of None is deleted."""
    parts: dict[str, object] = {f"host/{name}": host for name, host in (hosts or {}).items()}
    parts |= {f"event/{event.sequence}": event for event in events}
    parts |= {f"chapter/{number}": chapter for number, chapter in (chapters or {}).items()}
    parts |= {name: value for name, value in (("record", record), ("plan", plan)) if value}
    return {
        f"run/{run_id}/{name}": None if value is None else _sealed(codec.to_bytes(value))
        for name, value in parts.items()
    } | {f"run/{run_id}/value/{name}": _sealed(value) for name, value in (values or {}).items()}


def deletion(stored: Writes) -> Writes:
    return dict.fromkeys(stored)


def _sealed(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big") + data


def read_runs(entries: Mapping[str, bytes]) -> list[StoredRun]:
    """The runs among a store's entries, oldest first. The entries may come in any order."""
    by_run: dict[str, dict[str, bytes]] = defaultdict(dict)
    for key, value in entries.items():
        if key.startswith("run/"):
            _, run_id, name = key.split("/", 2)
            by_run[run_id][name] = value[4:]
            if _sealed(value[4:]) != value:
                raise UsageError(f"{key!r} doesn't match its checksum")
    return sorted(map(_read_run, by_run.values()), key=lambda run: run.record.serial)


def _read_run(entries: Mapping[str, bytes]) -> StoredRun:
    run = StoredRun(codec.from_bytes(Record, entries["record"]))
    for name, value in entries.items():
        if name == "plan":
            run.plan = codec.from_bytes(Plan, value)
        elif name.startswith("host/"):
            run.hosts[name.removeprefix("host/")] = codec.from_bytes(Host, value)
        elif name.startswith("value/"):
            run.values[name.removeprefix("value/")] = value
        elif name.startswith("event/"):
            run.events.append(codec.from_bytes(Event, value))
        elif name.startswith("chapter/"):
            run.chapters.append(codec.from_bytes(Chapter, value))
    run.record = migrations.upgraded(run.record, entries["record"], run.plan, run.hosts)
    run.chapters.sort(key=lambda chapter: chapter.generation)
    run.events.sort(key=lambda event: event.sequence)
    return run
