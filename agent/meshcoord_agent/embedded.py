"""The coordinator that an agent runs in its own process when none is named."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from meshcoord_agent.finder import Coordinators
from meshcoord_agent.options import Options
from meshcoord_agent.stopping import SAVE_SECONDS
from meshcoord_agent.voice import Say
from meshcoord_coordinator.core.state import StopRequested
from meshcoord_coordinator.registry import Registry
from meshcoord_coordinator.run import Run
from meshcoord_coordinator.server import Settings, serving
from meshcoord_coordinator.stores.memory import MemoryStore
from meshcoord_protocol.address import Address
from meshcoord_protocol.credentials import ensure_token, new_token
from meshcoord_protocol.tls import PLAIN


@dataclass(frozen=True)
class Embedded:
    as_coordinators: Coordinators
    _registry: Registry
    _say: Say

    def stop_job(self, why: str) -> None:
        for run in self._registry.latest_runs():
            run.apply(StopRequested(why=f"the agent that runs the coordinator {why}"))

    async def stay(self) -> None:
        """For when our own host has been drained, or another job has come to our port."""
        for run in self._registry.latest_runs():
            if not run.job.record.outcome and not run.job.record.stopping:
                self._say(
                    f"staying until job {run.job.record.job} ends, as its coordinator",
                    is_routine=True,
                )
                await run.ended.wait()


@contextlib.asynccontextmanager
async def embedded_coordinator(options: Options, say: Say) -> AsyncIterator[Embedded]:
    """For one host it opens no outside port and needs no file."""
    listen, spec = options.meeting.listen, options.join.spec
    assert listen
    token: str | None = new_token()
    if has_company := spec.nnodes + spec.spares > 1:
        token = None if options.insecure else ensure_token(options.token_file)

    settings = Settings(
        listen,
        token,
        options.tls if has_company else PLAIN,
        options.rdzv.host_timeout,
        embedded=True,
    )
    async with serving(settings, MemoryStore) as coordinator:
        port, registry = coordinator.address.port, coordinator.leadership.current().registry
        if has_company and not listen.port:
            here = Address(socket.gethostname(), port)
            say(
                f"this agent runs the coordinator. Give the other agents --coordinator {here}",
                is_routine=True,
            )
        # With TLS we must dial the name in our certificate, as the others do.
        name = (options.meeting.known_as or socket.gethostname()) if settings.tls else "127.0.0.1"
        ourselves = Coordinators([Address(name, port)], lambda: token, settings.tls)
        embedded = Embedded(ourselves, registry, say)
        warning = asyncio.create_task(_warn_of_spares(registry, say))
        try:
            yield embedded
        finally:
            warning.cancel()

        # The job can't go on without us, and every agent should hear how it ended.
        embedded.stop_job("has left")
        for run in registry.latest_runs():
            saving = SAVE_SECONDS if options.shutdown_timeout is None else options.shutdown_timeout
            await _everyone_has_heard(
                run, saving + options.rdzv.host_timeout, options.rdzv.close_timeout
            )


async def _everyone_has_heard(run: Run, to_end: float, to_leave: float) -> None:
    await run.until(run.ended.is_set, to_end)
    await run.until(lambda: run.is_deserted, to_leave)


async def _warn_of_spares(registry: Registry, say: Say) -> None:
    await registry.has_runs.wait()
    run = registry.latest_runs()[0]
    await run.until(lambda: len(run.job.hosts) > run.job.record.spec.fewest_hosts)
    say(
        "warning: the job can survive the loss of another host, but not of this one, which runs "
        "its coordinator. Under `coordinator serve` it could."
    )
