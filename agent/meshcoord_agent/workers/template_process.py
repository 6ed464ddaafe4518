"""The agent's handle on its template: it starts it, replaces it, and gets keepers from it."""

from __future__ import annotations

import os
import resource
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshcoord_agent.config.options import Options
from meshcoord_agent.output.console import Console
from meshcoord_agent.preload.implied import implied_preloads
from meshcoord_agent.preload.rehearsal import Rehearsal, plan_rehearsal
from meshcoord_agent.preload.script import Script
from meshcoord_agent.preload.select import Preload
from meshcoord_agent.template import channel, linux, messages
from meshcoord_agent.template.imports.origin import package_of
from meshcoord_agent.template.imports.variables import Settings
from meshcoord_hooks import site
from meshcoord_protocol.errors import Error
from meshcoord_protocol.job import Runtime
from meshcoord_protocol.rules.runtime_detection import FRAMEWORKS

# The working directory must not be on the path while libraries are imported.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); at_start = set(sys.modules); "
    "from meshcoord_agent.template.main import main; main(at_start)"
)
_SWEEP_SECONDS = 3.0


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
        self._open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # We never kill these. At first they are such as the `tee` of a shell that then became us.
        self._spared = linux.children()
        linux.adopt_orphans()
        self._start(options.preloads, is_last=not options.preloads)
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
        channel.send(keeper.channel, messages.CheckTemplate(files))
        reply = await channel.next_message(keeper.channel)
        if not isinstance(reply, messages.Checked):
            return False
        if reply.why_stale:
            self._console.say(f"importing the libraries again: {reply.why_stale}")
            self._replace(self._preloads)
        return not reply.why_stale

    async def new_keeper(self) -> KeeperProcess:
        """A new keeper, as soon as the template has made its imports."""
        while True:
            if not self._ready:
                await self._await_imports()
                continue
            ours, theirs = channel.pair()
            template_pid = self._process.pid
            with theirs:
                channel.send(self._channel, messages.ForkKeeper(), [theirs.fileno()])
            try:
                if isinstance(greeting := await channel.next_message(ours), messages.Forked):
                    return KeeperProcess(ours, greeting.pid, template_pid)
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

    async def sweep_after(self, keeper: KeeperProcess) -> None:
        """Kill the processes that a keeper has left to us by dying before it had cleaned up."""
        import asyncio  # Not at the top: the template is started first, so that the two overlap.

        await asyncio.to_thread(linux.await_end, keeper.pid)
        while killed := linux.kill_children(spare={self._process.pid, *self._spared}):
            await asyncio.to_thread(linux.reap, killed)

    def spare(self, keeper: KeeperProcess) -> None:
        """Let a keeper and its children outlive us. It exits when we do."""
        self._spared.add(keeper.pid)
        keeper.channel.detach()

    def close(self) -> None:
        """Kill the template and all that is left below us, and wait for those that can die."""

        def sweep() -> None:
            self._process.wait()
            linux.kill_descendants(spare=self._spared)

        self._kill()
        sweeping = threading.Thread(target=sweep, daemon=True)
        sweeping.start()
        sweeping.join(_SWEEP_SECONDS)

    async def _await_imports(self) -> None:
        process = self._process
        with self._channel.dup() as ours:  # A worker's news may replace the template meanwhile.
            message = await channel.next_message(ours)
        match message:
            case _ if process is not self._process:
                pass
            case messages.Loaded():
                self._ready = True
            case messages.CantPreload(module, why):
                self.preload_less(module, why)
            case messages.NeedsCorrections(corrections):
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
        self._kill()
        # A large process takes a while to die, and the event loop must not wait for that.
        threading.Thread(target=self._process.wait, daemon=True).start()
        self._start(preloads)

    def _start(self, preloads: Sequence[Preload], is_last: bool = True) -> None:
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
        setup = messages.SetUp(
            variables={"PYTHONPATH": options.environment.get("PYTHONPATH")},
            per_worker=list(options.inventory.per_worker),
            runs_cold=not self.forks_workers and not watched,
            open_files=self._open_files,
        )
        channel.send(self._channel, setup)
        self._send_preloads(preloads, is_last=is_last)

    def _send_preloads(
        self, preloads: Sequence[Preload], rehearsal: Rehearsal | None = None, is_last: bool = True
    ) -> None:
        rehearsal = rehearsal or Rehearsal(imports=[], until=[])
        order = messages.Load(
            preloads=[preload.as_request() for preload in preloads],
            rehearse=[preload.as_request() for preload in rehearsal.imports],
            rehearse_until=rehearsal.until,
            is_last=is_last,
        )
        channel.send(self._channel, order)

    def _kill(self) -> None:
        self._channel.close()
        self._process.kill()
