"""The agent's handle on its template: it starts it, replaces it, and gets keepers from it."""

from __future__ import annotations

import os
import resource
import socket
import subprocess
import sys
import threading
from typing import NamedTuple

from meshcoord_agent.config.options import Options
from meshcoord_agent.output.console import Console
from meshcoord_agent.processes import channel, linux, messages
from meshcoord_hooks import site
from meshcoord_protocol.errors import Error
from meshcoord_protocol.job import Runtime

# The working directory must not be on the path while our modules are imported.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); at_start = set(sys.modules); "
    "from meshcoord_agent.warm.template import main; main(at_start)"
)
# For the template's imports or its check of their files: --first-step-timeout, within these.
_LEAST_SECONDS, _MOST_SECONDS = 20.0, 300.0
_SWEEP_SECONDS = 3.0


class KeeperProcess(NamedTuple):
    channel: socket.socket
    pid: int
    template_pid: int


class TemplateProcess:
    _channel: socket.socket
    _process: subprocess.Popen[bytes]

    def __init__(self, options: Options, console: Console) -> None:
        self._options = options
        self._console = console
        # False once each worker must be a new Python process.
        self.is_warm = options.is_warm
        # A library sizes its pools by the CPUs that it has at import.
        self._shares = not options.numa_binding
        timeout = options.join.spec.first_step_timeout or _MOST_SECONDS
        self._patience = min(max(timeout, _LEAST_SECONDS), _MOST_SECONDS)
        self._open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # We never kill these. At first they are such as the `tee` of a shell that then became us.
        self._spared = linux.children()
        linux.adopt_orphans()
        self._start()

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
        if keeper.template_pid != self._process.pid:
            return False
        channel.send(keeper.channel, messages.CheckTemplate(files))
        try:
            reply = await channel.next_message(keeper.channel, self._patience)
        except TimeoutError:
            self._start_cold(f"checking the imported files took over {self._patience:g} s")
            return False
        if not isinstance(reply, messages.Checked):
            return False
        if reply.why:
            self._console.say(f"importing the libraries again: {reply.why}")
            self._replace()
        return not reply.why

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
        try:
            message = await channel.next_message(self._channel, self._patience)
        except TimeoutError:
            if not self.is_warm:
                raise Error(f"Python didn't start within {self._patience:g} s") from None
            self._start_cold(f"the script's imports have taken over {self._patience:g} s")
            return
        match message:
            case messages.Loaded():
                self.loaded, self._ready = message, True
            case messages.Refused(why) if self._shares:
                self._console.say(f"not sharing the script's imports between workers: {why}")
                self._shares = False
                self._replace()
            case messages.Shadowed(file):
                self._start_cold(f"{file} hides a module that is already loaded")
            case _ if self.is_warm:
                self._start_cold("the template process died")
            case _:
                raise Error("the process that starts them died")

    def _start_cold(self, why: str) -> None:
        if self.is_warm:
            self._console.say(f"starting cold: {why}")
        self.is_warm = False
        self._replace()

    def _replace(self) -> None:
        self._kill()
        # A large process takes a while to die, and the event loop must not wait for that.
        threading.Thread(target=self._process.wait, daemon=True).start()
        self._start()

    def _start(self) -> None:
        options = self._options
        self.loaded, self._ready = messages.Loaded(is_final=True, has_store=False), False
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
            python_path=options.environment.get("PYTHONPATH"),
            main=str(options.command.source) if options.command.module else "",
            per_worker=sorted(options.per_worker),
            preloaded=options.preloaded,
            capability=options.inventory.capability,
            is_warm=self.is_warm,
            shares=self._shares,
            runs_cold=not self.is_warm and not watched,
            open_files=self._open_files,
        )
        channel.send(self._channel, setup)

    def _kill(self) -> None:
        self._channel.close()
        self._process.kill()
