"""What a release stored, and the names that it made public, against today's code."""

import contextlib
import importlib
import inspect
import json
import sqlite3
from pathlib import Path

import pytest

import meshcoord
from tests.docs.reference import COMMANDS
from tests.support.harness import ROOT

HERE = Path(__file__).parent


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


def within(old, new):
    """Whether the new JSON has all that the old one had."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


@pytest.mark.parametrize("names", ["names.txt", "names-2.txt"])
def test_no_released_flag_name_or_field_has_gone(names):
    """Each file has what one release added."""
    assert set((HERE / names).read_text().splitlines()) - set(public_names()) == set()


@pytest.mark.parametrize(("sample", "job"), [("store-1", "gpt"), ("store-1-snapshots", "job")])
def test_a_store_of_format_1_opens_whole(lab, sample, job):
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
