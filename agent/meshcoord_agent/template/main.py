"""The template: it imports the framework once, then forks a keeper for each generation.

With nothing to import it is still there, as the small parent from which cold workers are run.
"""

from __future__ import annotations

import gc
import os
import re
import resource
import signal
import site
import socket
import sys
from collections.abc import Iterator

from meshcoord_agent.template import channel, linux, messages, tcp_store, worker
from meshcoord_agent.template.imports import origin, sources, variables
from meshcoord_agent.template.imports.hidden import HiddenModules
from meshcoord_agent.template.imports.shared import Unfit, preload
from meshcoord_agent.template.keeper import Keeper
from meshcoord_agent.template.rehearsal import corrections_for, rehearse
from meshcoord_agent.template.reseeding import Generators, renew_identity
from meshcoord_agent.template.standby import Standby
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
    for name in origin.STARTUP_MODULES:
        sys.modules.pop(name, None)  # These are our stand-ins. Each worker runs the user's.

    setup, _ = channel.receive(agent)
    if not isinstance(setup, messages.SetUp):
        return
    variables.apply(setup.variables)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (setup.open_files, most_files))
    startup.install()
    path_files = _path_files()
    hidden = HiddenModules()
    generators = Generators(hidden)
    _load(agent, hidden, generators, {*variables.PER_WORKER, *setup.per_worker})

    def why_stale() -> str | None:
        if not setup.runs_cold and _path_files() != path_files:
            return "a .pth file has changed"
        return next(filter(None, (item.sources.change() for item in hidden.items)), None)

    request, fds = Keeper(_fork_keepers(agent), why_stale).run()
    if isinstance(request, messages.StartStore):
        linux.set_title(["meshcoord TCPStore"])
        tcp_store.serve(fds[0], request.address, request.port, request.is_expected)

    argv = [_LOCAL_RANK.sub(str(request.local_rank), word) for word in argv]
    warm = worker.WarmWorker(argv, hidden, loaded_at_start)
    if not setup.runs_cold:
        generators.reseed()
        renew_identity(hidden)
        warm.set_up_interpreter()
    if isinstance(request, messages.StartStandby):
        linux.set_title(["meshcoord standby", "idle"])
        shared = dict(os.environ)
        _apply_settings(request, hidden)
        request, fds = Standby(socket.socket(fileno=fds[0]), hidden, request).run()
        variables.apply(variables.changes(os.environ, shared))

    worker.take_streams(fds[: request.streams])
    import_log = fds[-1] if len(fds) > request.streams else None
    _apply_settings(request, hidden)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if setup.runs_cold:
        if import_log is not None:
            os.close(import_log)
        worker.run_cold(argv, os.environ)
    warm.run(import_log)


def _load(
    agent: socket.socket, hidden: HiddenModules, generators: Generators, per_worker: set[str]
) -> None:
    """Import what the agent asks for. It returns only if workers can be forked from the result."""
    gc.disable()  # An import makes many objects and little garbage.
    corrections: messages.Corrections = {}
    try:
        for order in _orders(agent):
            for request in order.preloads:
                corrections |= corrections_for(preload(request, hidden, per_worker))
            if order.rehearse:
                corrections |= rehearse(order.rehearse, order.rehearse_until, hidden)
    except Unfit as unfit:
        _give_up(agent, messages.CantPreload(unfit.module, unfit.why))
    if corrections:
        _give_up(agent, messages.NeedsCorrections(corrections))
    generators.stop_watching()
    # A collection in a worker would write to every object, and so copy every shared page.
    gc.freeze()
    gc.enable()
    channel.send(agent, messages.Loaded())


def _orders(agent: socket.socket) -> Iterator[messages.Load]:
    while True:
        order, _ = channel.receive(agent)
        if not isinstance(order, messages.Load):
            os._exit(0)
        yield order
        if order.is_last:
            return


def _give_up(agent: socket.socket, message: messages.Message) -> None:
    channel.send(agent, message)
    channel.discard_until_closed(agent)
    os._exit(0)


def _path_files() -> object:
    """What a new Python would build its sys.path from."""
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return sources.stamps(users), sources.path_files([*site.getsitepackages(), *users])


def _apply_settings(
    request: messages.StartWorker | messages.StartStandby, hidden: HiddenModules
) -> None:
    variables.apply(request.variables)
    if request.cpus:
        linux.set_affinity(request.cpus)
        hidden.accept_affinity()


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
