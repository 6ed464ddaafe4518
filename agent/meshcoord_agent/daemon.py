"""The process behind `meshrun`: an agent, its signals, and a coordinator if it needs one."""

from __future__ import annotations

import asyncio
import contextlib
import signal

from meshcoord_agent.agent import Agent
from meshcoord_agent.console import Console
from meshcoord_agent.launcher import Launcher
from meshcoord_agent.options import Options
from meshcoord_protocol.credentials import find_token
from meshcoord_protocol.job import Outcome

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


async def serve(options: Options, launcher: Launcher, console: Console) -> Outcome:
    async with contextlib.AsyncExitStack() as stack:
        address, own_token = options.coordinator, None
        if address is None:
            from meshcoord_agent.embedded import embedded_coordinator

            embedding = embedded_coordinator(options, console.say)
            address, own_token = await stack.enter_async_context(embedding)

        def token() -> str | None:
            # Looked for at each attempt: the coordinator may not have made it yet.
            return own_token or (None if options.insecure else find_token(options.token_file))

        agent = Agent(options, address, token, launcher, console)
        loop = asyncio.get_running_loop()
        for signum in _ENDING:
            if (
                signum is not signal.SIGHUP or signal.getsignal(signum) is not signal.SIG_IGN
            ):  # nohup
                loop.add_signal_handler(signum, agent.leave, signum)
        for signum in _FORWARDED:
            loop.add_signal_handler(signum, agent.forward, signum)
        loop.add_signal_handler(signal.SIGWINCH, console.resize)
        return await agent.run()
