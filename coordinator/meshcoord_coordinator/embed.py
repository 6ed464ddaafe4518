"""A coordinator inside another program's event loop. It is all that an agent may import."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable

from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_common.rpc.tls import Tls
from meshcoord_coordinator.core.inputs import StopRequested
from meshcoord_coordinator.jobs.recorder import Recorder
from meshcoord_coordinator.jobs.registry import Registry
from meshcoord_coordinator.rpc.server import CantListen, Settings, serving
from meshcoord_coordinator.rpc.shared_port import SharedPort
from meshcoord_coordinator.stores.memory import MemoryStore
from meshcoord_protocol.address import Address

__all__ = ["CantListen", "EmbeddedCoordinator", "SharedPort", "start"]


class EmbeddedCoordinator:
    def __init__(self, port: int, registry: Registry, shared_port: SharedPort | None) -> None:
        self.port = port
        self.shared_port = shared_port
        self._registry = registry

    @property
    def running_jobs(self) -> list[str]:
        """The names of the jobs that have neither ended nor been told to."""
        records = (run.job.record for run in self._registry.latest_runs())
        return [record.job for record in records if not record.outcome and not record.is_stopping]

    @property
    def first_run_id(self) -> str:
        """Empty until there is a job."""
        return next((run.job.record.run_id for run in self._registry.latest_runs()), "")

    def stop_jobs(self, why: str) -> None:
        for run in self._registry.latest_runs():
            run.apply(StopRequested(why=why))

    async def wait_until_ended(self, job: str) -> None:
        await self._registry.find(job).ended.wait()

    async def wait_until_agents_have_left(self, to_end: float, to_leave: float) -> None:
        """Give each job `to_end` seconds to end, and its agents `to_leave` more to hear of it."""
        for run in self._registry.latest_runs():
            await run.until(run.ended.is_set, to_end)
            await run.until(run.has_no_streams, to_leave)

    async def wait_for_job(self) -> None:
        await self._registry.has_runs.wait()

    async def wait_until_first_ends(self) -> None:
        await self.wait_for_job()
        await self._registry.latest_runs()[0].ended.wait()

    async def wait_for_extra_host(self) -> None:
        """Return when the first job has more hosts than it needs."""
        await self.wait_for_job()
        run = self._registry.latest_runs()[0]
        await run.until(lambda: len(run.job.hosts) > run.job.record.spec.fewest_hosts)


@contextlib.asynccontextmanager
async def start(
    listen: Address,
    token: str | None,
    tls: Tls,
    host_timeout: float,
    *,
    log_dir: str | None = None,
    warn: Callable[[str], None] = lambda _: None,
    shares_port: bool = False,
    is_in_agent: bool = True,
) -> AsyncIterator[EmbeddedCoordinator]:
    """Serve from memory while the context lasts. Raises CantListen if the port can't be had."""
    settings = Settings(
        listen, token, tls, host_timeout, embedded=is_in_agent, shares_port=shares_port
    )
    async with serving(settings, MemoryStore) as coordinator:
        registry = coordinator.leadership.current().registry
        recorder = Recorder(coordinator.leadership, coordinator.address.port, log_dir, warn)
        recording = BackgroundTasks(log_crash)
        recording.start(recorder.run())
        try:
            yield EmbeddedCoordinator(coordinator.address.port, registry, coordinator.shared_port)
        finally:
            await recording.cancel_and_wait()
            await recorder.finish()
        await coordinator.operators.let_callers_finish()
