"""The template: it imports the script's libraries once, then forks a keeper for each generation.

With nothing to import it is still there, as the small parent from which cold workers are run.
"""

from __future__ import annotations

import gc
import os
import re
import signal
import socket
import sys
from collections.abc import Iterable, Iterator

from meshcoord_agent.template import channel, linux, tcp_store, worker
from meshcoord_agent.template.channel import Message
from meshcoord_agent.template.keeper import STORE, Keeper
from meshcoord_agent.template.safety import fork_hazard
from meshcoord_agent.template.shelf import Shelf
from meshcoord_agent.template.variables import PER_WORKER, Reads

# A scheduler sends these to every process of a job. They are meant for the agent and the workers.
_NOT_FOR_US = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}


def main(loaded_at_start: set[str]) -> None:
    """The arguments are the channel's descriptor, the agent's pid, and the workers' command."""
    _, descriptor, agent_pid, *argv = sys.argv
    linux.die_with(int(agent_pid))
    linux.set_title(["meshcoord template"])
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _NOT_FOR_US)
    agent = socket.socket(fileno=int(descriptor))
    agent.set_inheritable(False)

    setup, _ = channel.receive(agent)
    if setup is None:
        return
    shelf = Shelf()
    try:
        _preload(shelf, _preloads(agent), {*PER_WORKER, *setup["per_worker"]})
    except _Unfit as unfit:
        channel.send(agent, {"event": "unfit", "why": unfit.why, "module": unfit.module})
        # If we left with a message unread, the agent would get a reset in place of ours.
        while channel.receive(agent)[0]:
            pass
        os._exit(0)
    loaded = {name.partition(".")[0] for name in shelf.modules().keys() - loaded_at_start}
    channel.send(agent, {"event": "ready"})

    request, fds = Keeper(_fork_keepers(agent)).run()
    if request["child"] == STORE:
        linux.set_title(["meshcoord TCPStore"])
        tcp_store.serve(fds[0], request["address"], request["port"], request["expected"])
    worker.take_streams(fds)
    os.environ.update(request["variables"])
    if request["cpus"]:
        os.sched_setaffinity(0, request["cpus"])
        shelf.accept_affinity()
    # torchrun's one macro.
    argv = [
        re.sub(r"\$(\{local_rank\}|local_rank\b)", str(request["child"]), word) for word in argv
    ]
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if setup["exec"]:
        worker.run_cold(argv, os.environ)
    worker.WarmWorker(argv, shelf, loaded).run()


class _Unfit(Exception):
    """Workers can't be forked from this process. `module` is the import that made it so."""

    def __init__(self, why: str, module: str) -> None:
        self.why, self.module = why[:500], module


def _preloads(agent: socket.socket) -> Iterator[Message]:
    while True:
        if (some := channel.receive(agent)[0]) is None:
            os._exit(0)
        yield from some["preloads"]
        if some["is_all"]:
            return


def _preload(shelf: Shelf, preloads: Iterable[Message], per_worker: set[str]) -> None:
    gc.disable()  # An import makes many objects and little garbage.
    for preload in preloads:
        name, uncertain = preload["module"], preload["uncertain"]
        if not preload["is_foreseen"]:
            _check_foreseeable(name, Reads(packages=[name]), uncertain)
        try:
            reads = shelf.preload(name, preload["settings"], preload["is_foreseen"]).reads
        except BaseException as error:
            raise _Unfit(f"importing {name} raised {type(error).__name__}: {error}", name) from None
        _check_foreseeable(name, reads, uncertain)
        if variable := reads.first_of(per_worker):
            raise _Unfit(f"importing {name} reads {variable}, which differs by worker", name)
        if hazard := fork_hazard():
            raise _Unfit(f"importing {name} {hazard}", name)
    # A collection in a worker would write to every object, and so copy every shared page.
    gc.freeze()
    gc.enable()


def _check_foreseeable(module: str, reads: Reads, uncertain: list[str]) -> None:
    if variable := reads.first_of(uncertain):
        raise _Unfit(f"the script may set {variable} at run time, before that import", module)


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
