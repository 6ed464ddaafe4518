"""The template: it runs as much of the script's opening as workers can share, and forks keepers.

For workers that start cold it is still there, as the small parent from which they are run.
"""

from __future__ import annotations

import gc
import importlib
import os
import re
import resource
import signal
import socket
import sys
from collections.abc import Iterable
from typing import NoReturn

from meshcoord_agent.processes import channel, linux, messages, tcp_store
from meshcoord_agent.processes.keeper import Keeper
from meshcoord_agent.warm import worker
from meshcoord_agent.warm.files import namesake_in
from meshcoord_agent.warm.forking import Generators, fork_hazard, renew_identity
from meshcoord_agent.warm.opening import Opening, Pause, Rules
from meshcoord_agent.warm.sharing import SharingRules
from meshcoord_agent.warm.standby import Standby
from meshcoord_agent.warm.system_calls import Note, tell_tracer
from meshcoord_hooks import startup

# A scheduler sends these to every process of a job. They are meant for the agent and the workers.
_NOT_FOR_US = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
# torchrun's one macro.
_LOCAL_RANK = re.compile(r"\$(\{local_rank\}|local_rank\b)")


def main(loaded_at_start: set[str]) -> None:
    """The arguments are the channel's descriptor, the agent's pid, and the workers' command."""
    _, descriptor, agent_pid, *argv = sys.argv
    linux.die_with(int(agent_pid))
    linux.set_title(["meshcoord template"])
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _NOT_FOR_US)
    agent = socket.socket(fileno=int(descriptor))
    agent.set_inheritable(False)
    for name in ("sitecustomize", "usercustomize"):
        sys.modules.pop(name, None)  # These are our stand-ins. The opening runs the user's.
    for name in ("mmap", "resource", "termios"):
        del sys.modules[name]  # torch or JAX does without, so a script may have one of its own.

    setup, _ = channel.receive(agent)
    if isinstance(setup, messages.SetUp):
        if setup.python_path is None:
            del os.environ["PYTHONPATH"]
        else:
            os.environ["PYTHONPATH"] = setup.python_path
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (setup.open_files, most_files))
        startup.install()
        ours = sys.modules.keys() - loaded_at_start
        Template(agent, setup, argv, mask, ours).run()


class Template:
    """One run of the script. At its pauses, the process becomes a standby and then a worker."""

    def __init__(
        self,
        agent: socket.socket,
        setup: messages.SetUp,
        argv: list[str],
        signal_mask: Iterable[int],
        our_modules: set[str],
    ) -> None:
        """`our_modules` are those that are loaded, and that a new Python wouldn't have."""
        self._agent, self._setup, self._argv = agent, setup, argv
        self._signal_mask, self._our_modules = signal_mask, our_modules
        self._opening = Opening(setup, self._on_pause)
        self._generators = Generators()
        self._standby: Standby | None = None
        self._directory, self._path = os.getcwd(), set(sys.path)
        self._descriptors = set(linux.open_files())

    def run(self) -> None:
        """It returns, or raises, as the script does."""
        setup, opening = self._setup, self._opening
        gc.disable()  # An import makes many objects and little garbage.
        worker.set_up_interpreter(self._argv)
        opening.begin(SharingRules(opening, setup.per_worker, setup.preloaded))
        if not setup.is_warm:
            opening.pause_for_good()
        elif not setup.shares or any(map(_LOCAL_RANK.search, self._argv)):
            opening.pause_if(lambda rules: None if self._standby else "nothing is shared")
        worker.run_script(self._argv, self._on_end)

    def _on_end(self, error: BaseException | None) -> None:
        """An error may be a passing one, so no later worker is to inherit it."""
        if error is None:
            self._opening.pause_for_good()
        elif self._opening.is_ahead:
            why, place = f"it raised {type(error).__name__}", self._opening.place
            if self._standby:
                tell_tracer(Note.REFUSE, why)
            self._opening.stop_watching()
            self._give_up(messages.Refused(why, place))

    def _on_pause(self, pause: Pause) -> Rules | None:
        if self._standby:
            self._become_worker(*self._standby.await_turn(pause))
            return None
        self._get_ready_to_fork(pause)
        request, fds = Keeper(_fork_keepers(self._agent), self._why_stale).run()
        if isinstance(request, messages.StartStore | messages.StartStoreAhead):
            tcp_store.start(request, fds[0], self._opening.variables.common)

        if any(map(_LOCAL_RANK.search, self._argv)):
            self._argv[:] = [_LOCAL_RANK.sub(str(request.local_rank), word) for word in self._argv]
            worker.set_arguments(self._argv)
        if request.cpus:
            os.sched_setaffinity(0, request.cpus)
        self._generators.reseed()
        renew_identity()
        if isinstance(request, messages.StartStandby):
            self._opening.variables.give(request.variables)
            self._standby = Standby(socket.socket(fileno=fds[0]), self._opening, request)
            if not (next_pause := self._standby.go_on(pause)):
                return self._standby
            request, fds = self._standby.await_turn(next_pause)
        self._become_worker(request, fds)
        return None

    def _get_ready_to_fork(self, pause: Pause) -> None:
        if hazard := fork_hazard(self._descriptors):
            self._give_up(messages.Refused(hazard, ""))
        if self._setup.is_warm and (file := self._namesake()):
            self._give_up(messages.Shadowed(file))
        if pause.is_final:
            _import_client()
        self._generators.stop_watching()
        # A collection in a worker would write to every object, and so copy every shared page.
        gc.freeze()
        gc.enable()
        channel.send(self._agent, messages.Loaded(pause.is_final, tcp_store.is_loaded()))

    def _namesake(self) -> str | None:
        """A file of the user's that the script would import, had we not loaded that module."""
        folders = sorted(set(sys.path) - self._path)
        return next(filter(None, (namesake_in(each, self._our_modules) for each in folders)), None)

    def _why_stale(self) -> str | None:
        if not self._setup.is_warm:
            return None
        change = self._opening.files.change()
        return change.why if change else (file := self._namesake()) and f"{file} is new"

    def _become_worker(self, request: messages.StartWorker, fds: list[int]) -> None:
        opening, variables = self._opening, self._opening.variables
        opening.stop_watching()
        worker.take_streams(fds)
        if self._setup.runs_cold:
            self._run_cold(request)
        conflict = variables.conflict(request.variables)
        variables.give(request.variables)
        variables.settle()
        linux.set_title(self._argv)
        if wrong := conflict or opening.drivers.wrong_answer():
            # Nothing that the opening did has left the process, so no line seems to run twice.
            print(
                f"meshrun: starting cold: the imports had a wrong value for {wrong}",
                file=sys.stderr,
            )
            os.chdir(self._directory)
            self._run_cold(request)
        worker.begin()
        opening.output.release()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)

    def _run_cold(self, request: messages.StartWorker) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)
        worker.run_cold(self._argv, self._opening.variables.common | dict(request.variables))

    def _give_up(self, message: messages.Message) -> NoReturn:
        channel.send(self._agent, message)
        channel.discard_until_closed(self._agent)
        os._exit(0)


def _import_client() -> None:
    """Import what `init()` would, and what a JAX worker needs to find its place.

    protobuf reads a variable that the script may yet set, so it must not be loaded on our account.
    """
    wanted = {"meshcoord": "meshcoord._session", "jax": "meshcoord._runtimes.jax.distributed"}
    for module in (module for sign, module in wanted.items() if sign in sys.modules):
        importlib.import_module("meshcoord_protocol.worker")
        if "google.protobuf" in sys.modules:
            importlib.import_module(module)
            importlib.import_module("meshcoord._warm_up")


def _fork_keepers(agent: socket.socket) -> socket.socket:
    """Fork a keeper for each request. Returns only in a keeper, with its channel to the agent."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So keepers need no reaping.
    while True:
        request, fds = channel.receive(agent)
        if request is None:
            os._exit(0)
        if os.fork() == 0:
            agent.close()
            return socket.socket(fileno=fds[0])
        os.close(fds[0])
