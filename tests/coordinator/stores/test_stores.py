"""What every store must do, and then what only one of them must."""

import asyncio
import contextlib
import os
import sqlite3
from random import Random

import pytest

from meshcoord_coordinator.stores import open_store, schema
from meshcoord_coordinator.stores.interface import LeadershipLost
from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.job import Host, JobSpec, Mode
from meshcoord_protocol.limits import MAX_HOSTS, MAX_VALUE_BYTES
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.operator import Event
from meshcoord_protocol.storage import Plan, Record, Slot
from tests.support.etcd import Etcd


class Candidate:
    """A store as one coordinator has it, with calls that block."""

    def __init__(self, loop, url, name):
        self.store, self.run, self._election_states = open_store(url), loop.run_until_complete, []

        async def campaign():
            self.store.campaign(name, self._election_states.append)

        self.run(campaign())

    def until(self, condition):
        async def wait():
            while not (self._election_states and condition(self._election_states[-1])):
                await asyncio.sleep(0.01)

        self.run(asyncio.wait_for(wait(), 60))
        return self

    def leading(self):
        self.fencing_token = (
            self.until(lambda election: election.fencing_token)._election_states[-1].fencing_token
        )
        return self

    def commit(self, writes):
        self.run(self.store.commit(writes, self.fencing_token))

    def load(self):
        return self.run(self.store.load())

    def begin_term(self):
        return self.run(schema.begin_term(self.store, self.fencing_token))

    def close(self):
        if store := vars(self).pop("store", None):
            self.run(store.close())


@pytest.fixture
def candidate(lab):
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        yield lambda url, name="us:1": stack.enter_context(
            contextlib.closing(Candidate(loop, url, name))
        )


@pytest.fixture(params=["memory", "sqlite", "etcd"])
def url(request, lab):
    if request.param == "etcd":
        return Etcd(lab).url()
    return {"memory": "memory", "sqlite": f"sqlite:{lab.folder}/jobs.db"}[request.param]


@pytest.fixture
def store(url, candidate):
    return candidate(url).leading()


def test_commits_write_replace_and_delete(store):
    store.commit({"a": b"1", "a/é": b"2", "b": b"2", "empty": b""})
    store.commit({"a": None, "b": b"\x00\xff", "never": None})
    assert store.load() == {"a/é": b"2", "b": b"\x00\xff", "empty": b""}


def test_a_value_can_grow_large_shrink_and_go(store):
    for size in (3_500_000, 2**20, 2**20 + 1, 5):
        store.commit(entries := {"v": os.urandom(size), "v0": b"next to it"})
        assert store.load() == entries
    store.commit({"v": os.urandom(3_000_000)})
    store.commit({"v": None})
    assert store.load() == {"v0": b"next to it"}


def test_the_largest_job_comes_back_whole_in_the_next_term(store, url, candidate):
    assert store.begin_term() == (1, [])
    names = [Random(number).randbytes(64).hex() for number in range(MAX_HOSTS)]
    stored = schema.StoredRun(
        Record("team/gpt", "id", 1, JobSpec(MAX_HOSTS)),
        Plan(Mesh.parse("dp=131072"), Mode.PER_DEVICE, tuple(Slot(n, 8, n) for n in names)),
        {name: Host(name, "agent", 8) for name in names},
        [Event(number, 0.5, 0, "joined", "a") for number in range(12)],
        {"seed": os.urandom(MAX_VALUE_BYTES)},
    )
    store.commit(schema.writes("id", **vars(stored)))
    if url != "memory":
        store.close()
        store = candidate(url).leading()
    assert store.begin_term() == (2, [stored])


RECORD = schema.writes("x", Record("job", "x", 1, JobSpec()))["run/x/record"]


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ({"format": b"3"}, "it has format 3"),
        ({"term": b"1"}, "damaged"),
        ({"format": b"1", "run/x/record": RECORD.replace(b"job", b"jab")}, "its checksum"),
        ({"format": b"1", "run/x/plan": RECORD}, "damaged"),
    ],
)
def test_a_store_that_cannot_be_read_is_refused_untouched(store, entries, complaint):
    store.commit(entries)
    with pytest.raises(UsageError, match=complaint):
        store.begin_term()
    assert store.load() == entries


def test_a_file_that_is_not_ours_or_is_torn_is_refused_untouched(lab, candidate):
    (text := lab.folder / "notes.txt").write_text("not a database, but long enough to read" * 9)
    with contextlib.closing(sqlite3.connect(other := lab.folder / "other.db")) as database:
        database.execute("CREATE TABLE theirs (x)")
    ours = candidate(f"sqlite:{(torn := lab.folder / 'torn.db')}").leading()
    ours.commit({"format": b"1", "filler": bytes(100_000)})
    ours.close()
    torn.write_bytes(torn.read_bytes()[:50_000])
    for file in (text, other, torn):
        before = file.read_bytes()
        serve = ("serve", "--listen", lab.address, "--store", f"sqlite:{file}")
        lab.coordinator(*serve).is_refused("can't use the store")
        assert file.read_bytes() == before


def test_one_leads_on_etcd_and_its_writes_are_fenced_once_another_does(lab, candidate):
    etcd = Etcd(lab)
    first = candidate(etcd.url(), "first:1").leading()
    second = candidate(etcd.url(), "second:1").until(lambda s: s.leader == "first:1")
    candidate(etcd.url("test/nested")).leading().commit({"elsewhere": b""})
    first.commit({"a": b"1"})
    first.store._election.resign()
    second.leading()
    for writes in ({"a": b"2"}, {f"k{number}": b"" for number in range(1000)}):
        with pytest.raises(LeadershipLost):
            first.commit(writes)
    assert second.load() == {"a": b"1"}


@pytest.mark.parametrize("last_to_land", range(1, 8))
@pytest.mark.parametrize("finisher", ["itself", "its successor"])
def test_a_large_commit_that_is_cut_short_is_all_or_nothing(lab, candidate, last_to_land, finisher):
    url = Etcd(lab).url()
    store = candidate(url).leading()
    store.commit(old := {f"k{number}": b"old" for number in range(300)})
    new, client = dict.fromkeys(old, b"new"), store.store._etcd
    transact, landed = client.transact, []

    def lose_the_answer(*arguments, **fields):
        landed.append(transact(*arguments, **fields))
        if len(landed) == last_to_land:
            raise Unavailable("no answer")
        return landed[-1]

    client.transact = lose_the_answer
    with pytest.raises(Unavailable):
        store.commit(new)
    if finisher == "its successor":
        store.close()
        store = candidate(url).leading()
        expected = store.load()
        assert expected == (new if last_to_land >= 3 else old)
    else:
        store.commit(expected := new)
    store.commit(later := {"k0": b"later"})
    assert store.load() == expected | later
