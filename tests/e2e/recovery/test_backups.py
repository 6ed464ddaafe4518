"""A store is backed up while it runs, and restored under a job that has moved on."""

import contextlib
import shutil
import signal
import sqlite3

import pytest

from tests.support.etcd import Etcd
from tests.support.harness import free_port

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]


class InSqlite:
    def __init__(self, lab):
        self.url, self._folder = "sqlite:jobs.db", lab.folder

    def back_up(self):
        self._copy("jobs.db", "backup.db")

    def restore(self):
        self._copy("backup.db", "jobs.db")

    def _copy(self, *names):
        """What the sqlite3 command's `.backup` and `.restore` do."""
        source, target = (sqlite3.connect(self._folder / name) for name in names)
        with contextlib.closing(source), contextlib.closing(target):
            source.backup(target)


class InEtcd:
    def __init__(self, lab):
        self._lab, self._etcd = lab, Etcd(lab)
        self.url = self._etcd.url()

    def back_up(self):
        self._snapshot("save", "--endpoints", self._etcd.endpoints[0])

    def restore(self):
        self._etcd.kill(0)
        shutil.rmtree(self._lab.folder / "m0.etcd")
        self._snapshot("restore", *self._etcd.member_flags(0))
        self._etcd.start(0)

    def _snapshot(self, verb, *flags):
        self._lab.start("etcdctl", "snapshot", verb, "backup.db", *flags).exits(0)


@pytest.mark.parametrize(("kind", "addresses"), [(InSqlite, 1), (InSqlite, 2), (InEtcd, 1)])
def test_the_coordinator_catches_up_from_its_agents(lab, kind, addresses):
    script = lab.script("""
        import os, cues, meshcoord
        s = meshcoord.init(groups=False)
        cues.wait("backed up")
        cues.tell(generation=s.generation, seed=s.decide("seed", os.getpid))
        s.barrier()
        cues.wait(f"end {s.generation}")
        s.barrier()
        raise SystemExit(s.generation < 3)
    """)
    store = kind(lab)

    def serve_anew(coordinator=None, meanwhile=lambda: None):
        if coordinator:
            coordinator.signal(signal.SIGTERM)
            coordinator.exits(0)
        meanwhile()
        return lab.serve("--store", store.url)

    coordinator = serve_anew()
    known = ",".join([lab.address, f"127.0.0.1:{free_port()}"][:addresses])
    agents = lab.agents("--coordinator", known, "--no-warm", "--max-restarts", 3, script)
    coordinator.wait_for("running: ")
    store.back_up()
    for cue in ("backed up", "end 0"):
        lab.cue(cue)
    # The agents will have heard from terms that the backup hasn't.
    coordinator = serve_anew(serve_anew(coordinator))
    lab.cue("end 1")
    for agent in agents:
        agent.wait_for_facts(3)
    before = lab.status(until=lambda s: all(rank["report"] for rank in s["ranks"]))

    serve_anew(coordinator, meanwhile=store.restore)
    after = lab.status(until=lambda s: s["generation"] and all(r["report"] for r in s["ranks"]))
    for key in ("generation", "restarts", "digest", "ranks"):
        assert after[key] == before[key]
    first, lost = after["generations"][0], after["lost"]
    assert (first["ending"], first["seconds_lost"], lost["steps"]) == ("unknown", None, None)
    assert lost["text"]["goodput"].startswith("at most")
    lab.ask("why", "job", "--generation", 0).wait_for("may have failed")
    lab.cue("end 2"), lab.cue("end 3")
    for agent in agents:
        facts = agent.exits(0).facts
        assert [each["generation"] for each in facts] == [0, 1, 2, 3]
        assert len({each["seed"] for each in facts}) == 1


@pytest.mark.parametrize("value", ["'text'", "7", "1.5"])
def test_a_value_of_the_wrong_type_is_a_damaged_store(lab, value):
    coordinator = lab.serve()
    coordinator.signal(signal.SIGTERM)
    coordinator.exits(0)
    with contextlib.closing(sqlite3.connect(lab.folder / "jobs.db")) as db, db:
        db.execute(f"INSERT INTO entries VALUES ('run/1/record', {value})")
    again = lab.coordinator("serve", "--listen", lab.address, "--store", "sqlite:jobs.db")
    again.is_refused("it is damaged", "run/1/record")
