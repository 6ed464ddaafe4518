"""The event loop of `meshrun`: an agent, its signals, and a coordinator if it needs one."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal

from meshcoord_agent import signals
from meshcoord_agent.agent import Agent
from meshcoord_agent.config import pod
from meshcoord_agent.config.options import ENDING_SIGNALS, Options
from meshcoord_agent.connection.leader_lookup import Coordinators
from meshcoord_agent.core.events import EndingSignal, SignalForWorkers
from meshcoord_agent.output.console import Console
from meshcoord_agent.output.log_files import LogFiles
from meshcoord_agent.warm.template_process import TemplateProcess
from meshcoord_common.local_jobs import LocalJob, advertising, tls_files
from meshcoord_common.rpc.credentials import find_token
from meshcoord_protocol.job import Outcome, Phase

# Kubernetes deletes the pods that still run once enough have succeeded, and their logs with them.
# So a spare lets the others exit first, unless its pod may have more commands to run.
_SPARES_SECONDS = 30.0


async def serve(
    options: Options, template: TemplateProcess, console: Console, logs: LogFiles
) -> Outcome:
    """Take part in the job until it ends, or we are told to leave."""

    def token() -> str | None:
        # Looked for at each attempt: the coordinator may not have made it yet.
        return None if options.insecure else find_token(options.token_file)

    def leave(signum: signal.Signals) -> None:
        signalled.set()
        console.hurry()
        if options.launcher and options.launcher.is_stopping():
            agent.stop_job(f"its launcher got {signum.name}")
        agent.handle(EndingSignal(signum))
        if embedded:
            embedded.stop_job(f"got {signum.name}")

    def forward(signum: signal.Signals) -> None:
        agent.handle(SignalForWorkers(signum))

    def describe() -> LocalJob:
        where, tls = ",".join(map(str, coordinators.addresses)), tls_files(coordinators.tls)
        return LocalJob(options.join.job, agent.run_id, where, coordinators.token(), tls)

    launcher, signalled = options.launcher, asyncio.Event()
    # The coordinator was started for this job, so the user may not know where it is.
    is_our_own = launcher.owns_coordinator if launcher else not options.names_coordinator
    async with contextlib.AsyncExitStack() as stack:
        embedded = None
        if options.coordinator_location.listen:
            from meshcoord_agent.connection.embedded_coordinator import embedded_coordinator

            embedded = await stack.enter_async_context(embedded_coordinator(options, console.say))
        named = Coordinators(options.coordinator_location.join, token, options.tls)
        coordinators = embedded.as_coordinators if embedded else named

        shared_port = embedded.shared_port if embedded else None
        agent = Agent(options, coordinators, template, console, logs, shared_port)
        ending = {*ENDING_SIGNALS, *options.ending_signals}
        signals.handle_in_loop(ending, leave, forward, console.resize)
        if is_our_own:
            stack.enter_context(advertising(describe))
        outcome = await agent.run()
        if embedded:
            await embedded.serve_remaining_jobs()
    is_whole_pod = pod.is_in_job(os.environ) and os.getpid() == 1
    if outcome.phase is Phase.SUCCEEDED and agent.is_spare and is_whole_pod:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(signalled.wait(), _SPARES_SECONDS)
    if agent.is_leaving:
        signals.ignore_sigterm()
    return outcome
