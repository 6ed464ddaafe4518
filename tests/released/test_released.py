"""What a release stored, and the names that it made public, against today's code."""

import contextlib
import importlib
import inspect
import json
import sqlite3
from pathlib import Path

import pytest

import meshcoord
from meshcoord_coordinator.core.inputs import Attached, Received, Recovered
from meshcoord_coordinator.core.machine import advance
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.stores import schema
from meshcoord_protocol.agent import HostStatus, Stage
from meshcoord_protocol.job import Phase
from meshcoord_protocol.storage import Ending
from meshcoord_protocol.v1 import job_pb2, operator_pb2, storage_pb2
from tests.docs.reference import COMMANDS
from tests.support.harness import ROOT

HERE = Path(__file__).parent
# What operators' programs read, and what is stored.
LASTING = [
    *operator_pb2.DESCRIPTOR.message_types_by_name.values(),
    *storage_pb2.DESCRIPTOR.message_types_by_name.values(),
    job_pb2.Host.DESCRIPTOR,
]
# Only stores had these, and stores/migrations.py reads them.
MIGRATED = {
    "meshcoord.v1.Record.planned = 15, type 8",
    "meshcoord.v1.Record.signalled = 21, type 8",
    "meshcoord.v1.Record.stopping = 10, type 9",
}
# It is signed now, which is the same on the wire for every value that was stored.
SIGNED = {"meshcoord.v1.SnapshotId.generation = 1, type 13"}


def public_names():
    for command, its in COMMANDS.items():
        yield from (f"{command} {flag}" for p in its.params for flag in p.opts if flag[0] == "-")
    for name in meshcoord.__all__:
        value = getattr(meshcoord, name)
        members = {f"{name}.{key}": each for key, each in vars(value).items() if key[0] != "_"}
        for path, each in {name: value, **members}.items():
            yield path
            if inspect.isfunction(each) or each is meshcoord.Client:
                yield from (f"{path}({key})" for key in inspect.signature(each).parameters)
    for proto in (ROOT / "protos/meshcoord_protocol/v1").glob("*.proto"):
        file = importlib.import_module(f"meshcoord_protocol.v1.{proto.stem}_pb2").DESCRIPTOR
        for message in file.message_types_by_name.values():
            yield from (f"{f.full_name} = {f.number}, type {f.type}" for f in message.fields)
        for enum in file.enum_types_by_name.values():
            yield from (f"{value.name} = {value.number}" for value in enum.values)
        for service in file.services_by_name.values():
            yield from (method.full_name for method in service.methods)


def reached_from(message, seen=()):
    yield message
    for field in message.fields:
        if field.message_type and field.message_type not in seen:
            yield from reached_from(field.message_type, (*seen, message))


def within(old, new):
    """Whether the new JSON has all that the old one had."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


@pytest.mark.parametrize("names", ["names.txt", "names-2.txt"])
def test_no_released_flag_name_or_field_has_gone(names):
    """Each file has what one release added. What agents say may change, with its version."""
    gone = set((HERE / names).read_text().splitlines()) - set(public_names())
    kept = {message.full_name for root in LASTING for message in reached_from(root)}
    internal = {line for line in gone if line.startswith("meshcoord.v1.") and "Service" not in line}
    internal -= {line for line in internal if line.split()[0].rpartition(".")[0] in kept}
    assert gone - internal <= MIGRATED | SIGNED


@pytest.mark.parametrize(
    ("moment", "ending", "after"),
    [
        ("running", None, None),
        ("failure", Ending.FAILURE, (Phase.STARTING, 1)),
        ("restart", Ending.RESTART, (Phase.STARTING, 0)),
        ("sigterm", Ending.SIGTERM, (Phase.STARTING, 0)),
        ("stop", Ending.STOP, (Phase.STOPPED, 0)),
        ("stop during a restart", Ending.STOP, (Phase.STOPPED, 0)),
    ],
)
def test_a_generation_that_was_ending_in_format_1_ends_for_the_same_reason(moment, ending, after):
    entries = json.loads((HERE / "store-1-endings.json").read_text())[moment]
    [run] = schema.read_runs({key: bytes.fromhex(value) for key, value in entries.items()})
    assert run.record.ending is ending
    if after:
        job = Job(10, run.record, run.plan, run.hosts)
        advance(job, Recovered(), 0)
        for host in run.hosts.copy().values():
            advance(job, Attached(host), 0)
        for name in "ab":
            advance(job, Received(name, HostStatus(0, Stage.HALTED)), 0)
        assert (job.record.phase, job.record.restarts) == after


@pytest.mark.parametrize(
    ("sample", "job"), [("store-1", "gpt"), ("store-1-snapshots", "job"), ("store-2", "job")]
)
def test_a_store_of_each_format_opens_whole(lab, sample, job):
    with contextlib.closing(sqlite3.connect(lab.folder / "jobs.db")) as database:
        database.executescript((HERE / f"{sample}.sql").read_text())
    lab.serve()
    with lab.client() as client:
        now = {"status": client.status(job), "why": client.why(job)}
        now["events"] = list(client.events(job))
    assert within(json.loads((HERE / f"{sample}.json").read_text()), now)


def test_a_file_of_pins_of_format_1_is_imposed(lab):
    lab.write("pins.json", (HERE / "pins-1.json").read_text())
    script = lab.script("""
        import meshcoord, torch
        meshcoord.init().pin_sharding({"weights": torch.ones(4, 2)}, "pins.json")
    """)
    assert "weights is pinned as ['dp=1: Shard(0)']" in lab.python(script).exits(1).err
