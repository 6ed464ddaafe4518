"""The process behind `meshrun`: an agent, its signals, and a coordinator if it needs one."""

from __future__ import annotations

import asyncio
import contextlib
import signal

from meshcoord_agent.agent import Agent
from meshcoord_agent.console import Console
from meshcoord_agent.finder import Coordinators
from meshcoord_agent.launcher import Launcher
from meshcoord_agent.options import Options
from meshcoord_protocol.credentials import find_token
from meshcoord_protocol.job import Outcome

_ENDING = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


async def serve(options: Options, launcher: Launcher, console: Console) -> Outcome:
    async with contextlib.AsyncExitStack() as stack:

        def token() -> str | None:
            # Looked for at each attempt: the coordinator may not have made it yet.
            return None if options.insecure else find_token(options.token_file)

        coordinators, embedded = Coordinators(options.coordinators, token, options.tls), None
        if not options.coordinators:
            from meshcoord_agent.embedded import embedded_coordinator

            embedded = await stack.enter_async_context(embedded_coordinator(options, console.say))
            coordinators = embedded.as_coordinators

        def leave(signum: signal.Signals) -> None:
            agent.leave(signum)
            if embedded:
                embedded.stop_job(f"got {signum.name}")

        agent = Agent(options, coordinators, launcher, console)
        loop = asyncio.get_running_loop()
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for signum in _ENDING if under_nohup else (*_ENDING, signal.SIGHUP):
            loop.add_signal_handler(signum, leave, signum)
        for signum in _FORWARDED:
            loop.add_signal_handler(signum, agent.forward, signum)
        loop.add_signal_handler(signal.SIGWINCH, console.resize)
        outcome = await agent.run()
        if embedded:
            await embedded.stay()
        return outcome
