"""The template: it imports the framework once, then forks a keeper for each generation.

With nothing to import it is still there, as the small parent from which cold workers are run.
"""

from __future__ import annotations

import gc
import os
import re
import signal
import site
import socket
import sys
from collections.abc import Iterator

from meshcoord_agent.template import channel, linux, tcp_store, worker
from meshcoord_agent.template.channel import Message
from meshcoord_agent.template.imports import origin, sources, variables
from meshcoord_agent.template.imports.hidden import HiddenModules
from meshcoord_agent.template.imports.shared import Unfit, preload
from meshcoord_agent.template.keeper import STORE, Keeper
from meshcoord_agent.template.rehearsal import Corrections, corrections_for, rehearse
from meshcoord_agent.template.reseeding import Generators, renew_identity
from meshcoord_agent.template.standby import Standby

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
    if setup is None:
        return
    variables.apply(setup["variables"])
    path_files = _path_files()
    hidden = HiddenModules()
    generators = Generators(hidden)
    _load(agent, hidden, generators, {*variables.PER_WORKER, *setup["per_worker"]})

    def why_stale() -> str | None:
        if not setup["exec"] and _path_files() != path_files:
            return "a .pth file has changed"
        return next(filter(None, (item.sources.change() for item in hidden.items)), None)

    request, fds = Keeper(_fork_keepers(agent), why_stale).run()
    if request.get("child") == STORE:
        linux.set_title(["meshcoord TCPStore"])
        tcp_store.serve(fds[0], request["address"], request["port"], request["expected"])

    local_rank = request.get("standby", request.get("child"))
    argv = [_LOCAL_RANK.sub(str(local_rank), word) for word in argv]
    warm = worker.WarmWorker(argv, hidden, loaded_at_start)
    if not setup["exec"]:
        generators.reseed()
        renew_identity(hidden)
        warm.set_up_interpreter()
    if "standby" in request:
        linux.set_title(["meshcoord standby"])
        shared = dict(os.environ)
        _take_place(request, hidden)
        request, fds = Standby(socket.socket(fileno=fds[0]), hidden, request).run()
        variables.apply(variables.changes(os.environ, shared))

    worker.take_streams(fds[: request["streams"]])
    import_log = fds[-1] if len(fds) > request["streams"] else None
    _take_place(request, hidden)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if setup["exec"]:
        if import_log is not None:
            os.close(import_log)
        worker.run_cold(argv, os.environ)
    warm.run(import_log)


def _load(
    agent: socket.socket, hidden: HiddenModules, generators: Generators, per_worker: set[str]
) -> None:
    """Import what the agent asks for. It returns only if workers can be forked from the result."""
    gc.disable()  # An import makes many objects and little garbage.
    corrections: Corrections = {}
    try:
        for order in _orders(agent):
            for request in order["preloads"]:
                corrections |= corrections_for(preload(request, hidden, per_worker))
            if rehearsal := order["rehearsal"]:
                corrections |= rehearse(rehearsal["imports"], rehearsal["until"], hidden)
    except Unfit as unfit:
        _give_up(agent, {"event": "unfit", "why": unfit.why, "module": unfit.module})
    if corrections:
        _give_up(agent, {"event": "corrections", "corrections": corrections})
    generators.stop_watching()
    # A collection in a worker would write to every object, and so copy every shared page.
    gc.freeze()
    gc.enable()
    channel.send(agent, {"event": "ready"})


def _orders(agent: socket.socket) -> Iterator[Message]:
    while True:
        if (order := channel.receive(agent)[0]) is None:
            os._exit(0)
        yield order
        if order["is_all"]:
            return


def _give_up(agent: socket.socket, message: Message) -> None:
    channel.send(agent, message)
    # If we left with a message unread, the agent would get a reset in place of ours.
    while channel.receive(agent)[0]:
        pass
    os._exit(0)


def _path_files() -> object:
    """What a new Python would build its sys.path from."""
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return sources.stamps(users), sources.path_files([*site.getsitepackages(), *users])


def _take_place(request: Message, hidden: HiddenModules) -> None:
    variables.apply(request["variables"])
    if request["cpus"]:
        linux.set_affinity(request["cpus"])
        hidden.accept_affinity()


def _fork_keepers(agent: socket.socket) -> socket.socket:
    """Returns only in a new keeper, with its channel to the agent."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So keepers need no reaping.
    while True:
        request, fds = channel.receive(agent)
        if request is None:
            os._exit(0)
        if os.fork() == 0:
            agent.close()
            return socket.socket(fileno=fds[0])
        os.close(fds[0])
