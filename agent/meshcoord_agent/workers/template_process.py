"""The agent's hold on its template: start it, replace it if need be, and get keepers from it."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from meshcoord_agent import site
from meshcoord_agent.config.options import Options
from meshcoord_agent.output.console import Console
from meshcoord_agent.preload.implied import implied_preloads
from meshcoord_agent.preload.rehearsal import Rehearsal, plan_rehearsal
from meshcoord_agent.preload.script import Script
from meshcoord_agent.preload.select import FRAMEWORKS, Preload
from meshcoord_agent.template import channel, linux
from meshcoord_agent.template.imports.origin import package_of
from meshcoord_agent.template.imports.variables import Settings
from meshcoord_protocol.errors import Error
from meshcoord_protocol.job import Runtime

# The working directory must not be on the path while libraries are imported.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); at_start = set(sys.modules); "
    "from meshcoord_agent.template.main import main; main(at_start)"
)


class KeeperProcess(NamedTuple):
    channel: socket.socket
    pid: int
    template_pid: int


class TemplateProcess:
    _channel: socket.socket
    _preloads: Sequence[Preload]
    _process: subprocess.Popen[bytes]

    def __init__(self, options: Options, console: Console) -> None:
        self._options = options
        self._console = console
        # False once each worker must be a new Python process.
        self.forks_workers = bool(options.preloads)
        self.script: Script | None = None
        self._has_corrected = False
        # Such as the `tee` of a shell that then replaced itself with us.
        self._inherited = linux.children()
        linux.adopt_orphans()
        self._start(options.preloads, is_all=not options.preloads)
        if options.preloads:
            # The template is busy with the framework meanwhile.
            libraries = {package_of(preload.module) for preload in options.preloads}
            self.script = Script(options.command, options.environment, libraries)
            more = implied_preloads(
                self.script.actions, options.join.spec.runtime, options.preloads
            )
            self._preloads = [*options.preloads, *more]
            self._send_preloads(more, plan_rehearsal(self.script.actions, self._preloads))

    def preloads(self, module: str) -> bool:
        return any(preload.module == module for preload in self._preloads)

    def is_current(self, keeper: KeeperProcess) -> bool:
        return keeper.template_pid == self._process.pid

    async def checked_keeper(self) -> KeeperProcess:
        """A new keeper, from a template whose libraries are those that are installed now."""
        keeper = await self.new_keeper()
        try:
            if await self.check(keeper):
                return keeper
            keeper.channel.close()
            keeper = await self.new_keeper()
            # No second check: an installation that is still going on must not hold us for ever.
            await self.check(keeper, files=False)
        except BaseException:
            keeper.channel.close()
            raise
        return keeper

    async def check(self, keeper: KeeperProcess, files: bool = True) -> bool:
        """Whether it can start a generation. If the template is out of date, it is replaced."""
        if not self.is_current(keeper):
            return False
        channel.send(keeper.channel, {"check": files})
        reply = await channel.next_message(keeper.channel)
        if reply and reply["stale"]:
            self._console.say(f"importing the libraries again: {reply['stale']}")
            self._replace(self._preloads)
        return bool(reply and not reply["stale"])

    async def new_keeper(self) -> KeeperProcess:
        """It waits for the template's imports."""
        while True:
            if not self._ready:
                await self._await_imports()
                continue
            ours, theirs = channel.pair()
            template_pid = self._process.pid
            with theirs:
                channel.send(self._channel, {}, [theirs.fileno()])
            try:
                if greeting := await channel.next_message(ours):
                    return KeeperProcess(ours, greeting["pid"], template_pid)
            except BaseException:
                ours.close()
                raise
            ours.close()
            if template_pid == self._process.pid:
                self._start_cold("the template process died")

    def preload_less(self, module: str, reason: str) -> None:
        """Leave this module and the ones after it to the script; with no module, all of them."""
        names = [preload.module for preload in self._preloads]
        if not module:
            self._start_cold(reason)
        elif module in names:
            kept = self._preloads[: names.index(module)]
            if any(preload.module in FRAMEWORKS for preload in kept):
                self._console.say(f"not preloading {module}: {reason}")
            else:
                self._console.say(f"starting cold: {reason.splitlines()[0]}")
                kept = []
            self._replace(kept)

    def sweep(self) -> None:
        """Between generations: end whatever a killed keeper or template has left to us."""
        linux.kill_descendants(spare={self._process.pid, *self._inherited})

    def sweep_after(self, keeper: KeeperProcess) -> None:
        """For when a keeper's channel has ended before it had cleaned up."""
        linux.await_end(keeper.pid)
        self.sweep()

    def close(self) -> None:
        self._stop()
        self.sweep()

    async def _await_imports(self) -> None:
        process = self._process
        with self._channel.dup() as ours:  # A worker's news may replace the template meanwhile.
            message = await channel.next_message(ours)
        match message:
            case _ if process is not self._process:
                pass
            case {"event": "ready"}:
                self._ready = True
            case {"event": "unfit", "module": module, "why": why}:
                self.preload_less(module, why)
            case {"event": "corrections", "corrections": corrections}:
                self._correct(corrections)
            case _ if self.forks_workers:
                self._start_cold("the template process died")
            case _:
                raise Error("the process that starts them died")

    def _correct(self, corrections: Mapping[str, Settings]) -> None:
        """Import again, under the variables that other libraries set before they import these."""
        if self._has_corrected:
            module = next(each.module for each in self._preloads if each.module in corrections)
            self.preload_less(module, f"libraries set {min(corrections[module])} in different ways")
            return
        self._has_corrected = True
        self._replace(
            [
                replace(each, settings={**each.settings, **corrections.get(each.module, {})})
                for each in self._preloads
            ]
        )

    def _start_cold(self, why: str) -> None:
        if self.forks_workers:
            self._console.say(f"starting cold: {why.splitlines()[0]}")
        self.forks_workers = False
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
                env=options.environment | site.for_template(options.environment),
                stdout=streams.fds[0],
                stderr=streams.fds[-1],
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        streams.close()
        # JAX's hooks must see how a script exits, and only the code that runs it can see every way.
        watched = options.join.spec.runtime is Runtime.JAX and options.command.source is not None
        setup = {
            "variables": {"PYTHONPATH": options.environment.get("PYTHONPATH")},
            "per_worker": list(options.inventory.per_worker),
            "exec": not self.forks_workers and not watched,
        }
        channel.send(self._channel, setup)
        self._send_preloads(preloads, is_all=is_all)

    def _send_preloads(
        self, preloads: Sequence[Preload], rehearsal: Rehearsal | None = None, is_all: bool = True
    ) -> None:
        order = {
            "preloads": list(map(asdict, preloads)),
            "rehearsal": rehearsal and asdict(rehearsal),
            "is_all": is_all,
        }
        channel.send(self._channel, order)

    def _stop(self) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()
