import asyncio
import contextlib

import pytest

from meshcoord_coordinator.core.inputs import Attached, Detached, Received, StopRequested
from meshcoord_coordinator.jobs import registry, runner
from meshcoord_coordinator.jobs.commit_queue import CommitQueue
from meshcoord_coordinator.jobs.metrics_hooks import MetricsHooks
from meshcoord_coordinator.stores.memory import MemoryStore
from meshcoord_coordinator.stores.schema import begin_term
from meshcoord_protocol.agent import HostStatus, Join, Stage, Welcome
from meshcoord_protocol.errors import NotFound, Unavailable
from meshcoord_protocol.job import Host, JobSpec, Phase, Progress, Rendezvous, Worker


class FullDisk(MemoryStore):
    full = False

    async def commit(self, writes, fencing_token):
        if self.full:
            raise Unavailable("the disk is full")
        await super().commit(writes, fencing_token)


@contextlib.asynccontextmanager
async def coordinator():
    commits = CommitQueue(store := FullDisk(), (1,), lambda: None, MetricsHooks())
    committing = asyncio.create_task(commits.run())
    yield registry.Registry(commits, [], 10, MetricsHooks()), commits, store
    committing.cancel()


def join(jobs, job, host="a", nnodes=100):
    joined, admitted = jobs.join(Join(job, JobSpec(nnodes), Host(host, host, 1)))
    return joined, joined.attach(Attached(admitted), term=1)


def test_nothing_is_announced_until_it_is_committed():
    async def story():
        async with coordinator() as (jobs, commits, store):
            store.full = True
            _, outbox = join(jobs, "job")
            while not commits.trouble:
                await asyncio.sleep(0)
            assert len(outbox) == 0
            store.full = False
            assert isinstance(await outbox.get(), Welcome)
            assert any(key.endswith("/host/a") for key in await store.load())

    asyncio.run(story())


def test_a_new_coordinator_does_not_take_a_job_for_one_that_has_made_no_step():
    async def story():
        async with coordinator() as (jobs, commits, store):
            await begin_term(store, (1,))
            run, _ = join(jobs, "job", nnodes=1)
            for update in (
                HostStatus(0, Stage.IDLE, Rendezvous("10.0.0.1", 5000, hosted=True)),
                HostStatus(0, Stage.RUNNING, workers=(Worker(0, 1),)),
                Progress(0, 800, 1.0),
            ):
                run.apply(Received("a", update))
            await commits.caught_up(timeout=60)
            _, stored = await begin_term(store, (1,))
            status = registry.Registry(commits, stored, 10, MetricsHooks()).find("job").summary()
            assert (status.phase, status.step_age) == (Phase.RUNNING, None)

    asyncio.run(story())


def test_old_events_and_runs_leave_the_store(monkeypatch):
    monkeypatch.setattr(runner, "MAX_EVENTS", 3)
    monkeypatch.setattr(registry, "MAX_ENDED_RUNS", 1)

    async def story():
        async with coordinator() as (jobs, commits, store):
            for name in ("old", "new"):
                for host in "abcde":
                    latest, _ = join(jobs, name, host)
                latest.apply(StopRequested())
                await latest.ended.wait()
            await commits.caught_up(timeout=60)
            with pytest.raises(NotFound):
                jobs.find("old")
            keys = await store.load()
            assert all(latest.job.record.run_id in key for key in keys)
            assert sum("/event/" in key for key in keys) == 3

    asyncio.run(story())


def test_an_abandoned_job_does_not_hold_its_name_against_a_new_spec():
    async def story():
        async with coordinator() as (jobs, _, _):
            first, outbox = join(jobs, "job", nnodes=3)
            first.detach(Detached("a"), outbox)
            second, _ = join(jobs, "job", nnodes=2)
            assert jobs.find("job") is second is not first

    asyncio.run(story())


def test_an_abandoned_job_says_that_a_new_one_took_its_name():
    async def story():
        async with coordinator() as (jobs, _, _):
            abandoned, outbox = join(jobs, "job")
            abandoned.detach(Detached("a"), outbox)
            join(jobs, "job", nnodes=3)
            return abandoned.job.record.outcome.message

    assert asyncio.run(story()) == "its agents had gone, and a new job took its name"
