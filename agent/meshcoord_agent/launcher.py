"""The agent's hold on its template: start it, replace it if need be, and get keepers from it."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict

from meshcoord_agent.console import Console
from meshcoord_agent.foresight import foresee
from meshcoord_agent.options import Options
from meshcoord_agent.preloading import FRAMEWORKS, Preload
from meshcoord_agent.template import channel, linux
from meshcoord_protocol.errors import Error
from meshcoord_protocol.job import Runtime

# The working directory must not be on the path while libraries are imported.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); at_start = set(sys.modules); "
    "from meshcoord_agent.template.main import main; main(at_start)"
)


class Launcher:
    _channel: socket.socket
    _keeper_pid: int
    _preloads: Sequence[Preload]

    def __init__(self, options: Options, console: Console) -> None:
        self._options = options
        self._console = console
        # Such as the `tee` of a shell that then replaced itself with us.
        self._inherited = linux.children()
        linux.adopt_orphans()
        self._start(options.preloads, is_all=False)
        # The template is busy with the framework meanwhile.
        runtime = options.join.spec.runtime
        more = foresee(options.command, runtime, options.environment, options.preloads)
        self._preloads = [*options.preloads, *more]
        self._send_preloads(more)

    async def new_keeper(self) -> socket.socket:
        """The channel to a keeper that is ready. It waits for the template's imports."""
        while True:
            if not self._ready:
                await self._await_imports()
                continue
            ours, theirs = channel.pair()
            with theirs:
                channel.send(self._channel, {}, [theirs.fileno()])
            try:
                if greeting := await channel.next_message(ours):
                    self._keeper_pid = greeting["pid"]
                    return ours
            except BaseException:
                ours.close()
                raise
            ours.close()
            self._start_cold("the template process died")
            self.sweep()

    def preload_less(self, module: str, reason: str) -> None:
        """Leave this module and the ones after it to the script; with no module, all of them."""
        names = [preload.module for preload in self._preloads]
        if module in names and FRAMEWORKS.keys() & names[: names.index(module)]:
            self._console.say(f"not preloading {module}: {reason}")
            self._replace(self._preloads[: names.index(module)])
        elif module in names or (names and not module):
            self._start_cold(reason)

    def sweep(self) -> None:
        """Between generations: end whatever a killed keeper or template has left to us."""
        linux.kill_descendants(spare={self._process.pid, *self._inherited})

    def sweep_after_keeper(self) -> None:
        """For when the latest keeper's channel has ended before it had cleaned up."""
        linux.await_end(self._keeper_pid)
        self.sweep()

    def close(self) -> None:
        self._stop()
        self.sweep()

    async def _await_imports(self) -> None:
        match await channel.next_message(self._channel):
            case {"event": "ready"}:
                self._ready = True
            case {"event": "unfit", "module": module, "why": why}:
                self.preload_less(module, why)
            case _ if self._preloads:
                self._start_cold("the template process died")
            case _:
                raise Error("the process that starts them died")

    def _start_cold(self, why: str) -> None:
        if self._preloads:
            self._console.say(f"starting cold: {why.splitlines()[0]}")
        self._replace([])

    def _replace(self, preloads: Sequence[Preload]) -> None:
        self._stop()
        self._start(preloads)

    def _start(self, preloads: Sequence[Preload], is_all: bool = True) -> None:
        options = self._options
        self._preloads, self._ready = preloads, False
        self._channel, theirs = channel.pair()
        streams = self._console.open_streams()
        arguments = [str(theirs.fileno()), str(os.getpid()), *options.command.argv]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, *arguments],
                env=options.environment,
                stdout=streams.fds[0],
                stderr=streams.fds[-1],
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        streams.close()
        # JAX's hooks must see how a script exits, and only the code that runs it can see every way.
        watched = options.join.spec.runtime is Runtime.JAX and options.command.source is not None
        setup = {
            "per_worker": list(options.inventory.per_worker),
            "exec": not preloads and not watched,
        }
        channel.send(self._channel, setup)
        self._send_preloads(preloads, is_all)

    def _send_preloads(self, preloads: Sequence[Preload], is_all: bool = True) -> None:
        channel.send(self._channel, {"preloads": list(map(asdict, preloads)), "is_all": is_all})

    def _stop(self) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()
