"""The process behind `meshrun`: an agent, its signals, and a coordinator if it needs one."""

from __future__ import annotations

import asyncio
import contextlib
import signal

from meshcoord_agent.agent import Agent
from meshcoord_agent.console import Console
from meshcoord_agent.finder import Coordinators
from meshcoord_agent.launcher import Launcher
from meshcoord_agent.logs import Logs
from meshcoord_agent.options import ENDING_SIGNALS, Options
from meshcoord_protocol.credentials import find_token
from meshcoord_protocol.job import Outcome

_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


async def serve(options: Options, launcher: Launcher, console: Console, logs: Logs) -> Outcome:
    async with contextlib.AsyncExitStack() as stack:

        def token() -> str | None:
            # Looked for at each attempt: the coordinator may not have made it yet.
            return None if options.insecure else find_token(options.token_file)

        coordinators, embedded = Coordinators(options.meeting.join, token, options.tls), None
        if options.meeting.listen:
            from meshcoord_agent.embedded import embedded_coordinator
            from meshcoord_coordinator.server import CantListen

            try:
                embedding = embedded_coordinator(options, console.say)
                embedded = await stack.enter_async_context(embedding)
                coordinators = embedded.as_coordinators
            except CantListen:
                if not options.meeting.join:
                    raise
                console.say(
                    f"port {options.meeting.listen.port} is taken, so we join whoever has it"
                )

        def leave(signum: signal.Signals) -> None:
            agent.leave(signum)
            if embedded:
                embedded.stop_job(f"got {signum.name}")

        agent = Agent(options, coordinators, launcher, console, logs)
        loop = asyncio.get_running_loop()
        for signum in _FORWARDED:
            loop.add_signal_handler(signum, agent.forward, signum)
        loop.add_signal_handler(signal.SIGWINCH, console.resize)
        for signum in {*ENDING_SIGNALS, *options.ending_signals}:
            under_nohup = signum is signal.SIGHUP and signal.getsignal(signum) is signal.SIG_IGN
            if not under_nohup:
                loop.add_signal_handler(signum, leave, signum)
        outcome = await agent.run()
        if embedded:
            await embedded.stay()
    if agent.leaving:
        # A scheduler's second SIGTERM must not cut off the last of the output.
        loop.remove_signal_handler(signal.SIGTERM)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return outcome
