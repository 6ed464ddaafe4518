"""What the coordinator keeps doesn't grow with the jobs or generations that it has seen."""

import asyncio
import gc

import pytest

from meshcoord_agent.connection.leader_lookup import Coordinators
from meshcoord_coordinator.jobs import registry, runner
from meshcoord_coordinator.rpc.server import Settings, serving
from meshcoord_coordinator.stores.memory import MemoryStore
from meshcoord_protocol.address import Address
from tests.support.pretend_agent import PretendAgent


@pytest.mark.parametrize(("jobs", "failures"), [(100, 0), (1, 100)])
def test_objects_and_stored_keys_stay_level(monkeypatch, caplog, jobs, failures):
    caplog.set_level("ERROR")  # pytest would keep every warning.
    monkeypatch.setattr(registry, "MAX_ENDED_RUNS", 1 if failures else 10)
    monkeypatch.setattr(runner, "MAX_EVENTS", 20)

    async def story():
        counts = []
        async with serving(Settings(Address("127.0.0.1", 0), None), MemoryStore) as coordinator:
            where = Coordinators([coordinator.address], lambda: None)
            for batch in range(1, 4):
                for number in range(jobs):
                    await PretendAgent(
                        where, f"job-{batch}-{number}", failures=batch * failures
                    ).run()
                await coordinator.leadership.term.commits.caught_up(timeout=60)
                gc.collect()
                counts.append((len(gc.get_objects()), len(await coordinator.store.load())))
        return counts

    _, (objects, keys), (objects_later, keys_later) = asyncio.run(story())
    assert keys_later == keys
    # One object kept for each job or generation would be 100.
    assert objects_later - objects < 100
