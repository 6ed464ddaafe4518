"""The coordinator that an agent runs in its own process when none is named."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from meshcoord_agent.config.meeting_points import MeetingPoint
from meshcoord_agent.config.options import Options
from meshcoord_agent.config.rdzv_conf import RdzvConf
from meshcoord_agent.connection.leader_lookup import Coordinators
from meshcoord_agent.core.stop_sequence import SAVE_SECONDS
from meshcoord_agent.output.agent_log import LogFunction
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_common.local_jobs import LocalJob, advertising, tls_files
from meshcoord_common.rpc.credentials import ensure_token, new_token
from meshcoord_common.rpc.tls import PLAIN, Tls
from meshcoord_coordinator import embed
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import UsageError

# After a launch's job has ended with no launcher there: for `coordinator wait` and `why`.
_LINGER_SECONDS = 30.0


@dataclass(frozen=True)
class Embedded:
    """The embedded coordinator, and how its own agent reaches it."""

    as_coordinators: Coordinators
    _coordinator: embed.EmbeddedCoordinator
    _say: LogFunction

    @property
    def shared_port(self) -> embed.SharedPort | None:
        return self._coordinator.shared_port

    def stop_job(self, why: str) -> None:
        self._coordinator.stop_jobs(f"the agent that runs the coordinator {why}")

    async def serve_remaining_jobs(self) -> None:
        """Stay on if our own host has been drained, or another job has come to our port."""
        while jobs := self._coordinator.running_jobs:
            self._say(f"staying until job {jobs[0]} ends, as its coordinator", is_routine=True)
            await self._coordinator.wait_until_ended(jobs[0])


@contextlib.asynccontextmanager
async def embedded_coordinator(
    options: Options, say: LogFunction
) -> AsyncIterator[Embedded | None]:
    """Run the coordinator, or give None if another agent on this machine was quicker to the port.

    For a job of one host, it opens no outside port and needs no token file.
    """
    location, spec = options.coordinator_location, options.join.spec
    assert location.listen
    has_other_hosts = spec.nnodes + spec.spares > 1
    token: str | None = new_token()
    if has_other_hosts:
        token = None if options.insecure else ensure_token(options.token_file)
    tls = options.tls if has_other_hosts else PLAIN

    async with contextlib.AsyncExitStack() as stack:
        try:
            timeout = options.rdzv.host_timeout
            starting = embed.start(
                location.listen,
                token,
                tls,
                timeout,
                log_dir=options.logging.log_dir,
                warn=say,
                shares_port=has_other_hosts,
            )
            coordinator = await stack.enter_async_context(starting)
        except embed.CantListen as error:
            if not location.join:
                twin = "If another agent of this job has it, give each a --node-rank of its own."
                raise UsageError(f"{error}\n{twin}") from None
            coordinator = None
        if coordinator is None:
            say(f"port {location.listen.port} is taken, so we join whoever has it")
            yield None
            return

        if has_other_hosts and not location.listen.port:
            here = Address(socket.gethostname(), coordinator.port)
            say(
                f"this agent runs the coordinator. Give the other agents --coordinator {here}",
                is_routine=True,
            )
        # With TLS we must dial the name in our certificate, as the others do.
        name = (location.known_as or socket.gethostname()) if tls else "127.0.0.1"
        ourselves = Coordinators([Address(name, coordinator.port)], lambda: token, tls)
        embedded = Embedded(ourselves, coordinator, say)
        tasks = BackgroundTasks(log_crash)
        tasks.start(_warn_of_spares(coordinator, say))
        if location.meeting_point:
            tasks.start(_release_at_end(coordinator, location.meeting_point))
        try:
            yield embedded
        finally:
            await tasks.cancel_and_wait()

        # The job can't go on without us, and every agent should hear how it ended.
        embedded.stop_job("has left")
        saving = SAVE_SECONDS if options.shutdown_timeout is None else options.shutdown_timeout
        await coordinator.wait_until_agents_have_left(
            to_end=saving + options.rdzv.host_timeout, to_leave=options.rdzv.close_timeout
        )


async def serve_one_job(
    job: str,
    port: int,
    token: str | None,
    tls: Tls,
    rdzv: RdzvConf,
    log_dir: str | None,
    on_listening: Callable[[int], None],
) -> None:
    """Be the coordinator of a launch on many hosts, until its job has ended or we get SIGTERM.

    It is a process apart from the agents, whose workers go on without it.
    """

    async def until_over() -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(coordinator.wait_for_job(), rdzv.join_timeout)
            await coordinator.wait_until_first_ends()
            await asyncio.sleep(_LINGER_SECONDS)

    def describe() -> LocalJob:
        here = Address(socket.gethostname() if tls else "127.0.0.1", coordinator.port)
        has_ended = not coordinator.running_jobs
        return LocalJob(job, coordinator.first_run_id, str(here), token, tls_files(tls), has_ended)

    listen = Address("0.0.0.0", port)
    timeout = rdzv.host_timeout
    starting = embed.start(listen, token, tls, timeout, log_dir=log_dir, is_in_agent=False)
    async with starting as coordinator:
        serving = asyncio.create_task(until_over())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
        on_listening(coordinator.port)
        with advertising(describe):
            await asyncio.wait([serving])


async def _release_at_end(coordinator: embed.EmbeddedCoordinator, claimed: MeetingPoint) -> None:
    """Before any agent has left, so that one that is launched again doesn't come to us."""
    try:
        await coordinator.wait_until_first_ends()
    finally:
        claimed.release()


async def _warn_of_spares(coordinator: embed.EmbeddedCoordinator, say: LogFunction) -> None:
    await coordinator.wait_for_extra_host()
    say(
        "warning: the job can survive the loss of another host, but not of this one, which runs "
        "its coordinator. Under `coordinator serve` it could."
    )
