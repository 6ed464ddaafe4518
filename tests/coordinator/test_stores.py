import asyncio
import contextlib
import sqlite3

import pytest

from meshcoord_coordinator.stores import open_store, schema
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Host, JobSpec, Mode
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.operator import Event
from meshcoord_protocol.storage import Plan, Record, Slot

run = asyncio.run


@pytest.fixture(params=["memory", "sqlite:{}/jobs.db"])
def store(request, tmp_path):
    store = open_store(request.param.format(tmp_path))
    yield store
    run(store.close())


def test_commits_write_replace_and_delete(store):
    run(store.commit({"a": b"1", "b": b"2", "empty": b""}))
    run(store.commit({"a": None, "b": b"\x00\xff", "never": None}))
    assert run(store.load()) == {"b": b"\x00\xff", "empty": b""}


def test_a_run_comes_back_whole_in_the_next_term(store):
    assert run(schema.begin_term(store)) == (1, [])
    stored = schema.StoredRun(
        Record("team/gpt", "id", 1, JobSpec()),
        Plan(Mesh.parse("dp=2"), Mode.PER_DEVICE, (Slot("rack/a", 2),)),
        {"rack/a": Host("rack/a", "agent", 2)},
        [Event(number, 0.5, 0, "joined", "a") for number in range(12)],
    )
    run(store.commit(schema.writes("id", **vars(stored))))
    assert run(schema.begin_term(store)) == (2, [stored])


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ({"format": b"2"}, "it has format 2"),
        ({"term": b"1"}, "damaged"),
        ({"format": b"1", "run/x/record": b"\xff"}, "should hold a Record"),
    ],
)
def test_a_store_that_cannot_be_read_is_refused_untouched(store, entries, complaint):
    run(store.commit(entries))
    with pytest.raises(UsageError, match=complaint):
        run(schema.begin_term(store))
    assert run(store.load()) == entries


def test_someone_elses_file_is_refused_untouched(tmp_path):
    (text := tmp_path / "notes.txt").write_text("not a database, but long enough to be read" * 9)
    with contextlib.closing(sqlite3.connect(other := tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE theirs (x)")
    for file in (text, other):
        before = file.read_bytes()
        with pytest.raises(UsageError, match="can't use the store"):
            open_store(f"sqlite:{file}")
        assert file.read_bytes() == before
