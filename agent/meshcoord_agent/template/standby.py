"""A standby: a process that imports what a worker will need, and then becomes that worker."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from meshcoord_agent.template import channel, linux, messages
from meshcoord_agent.template.fork_safety import open_accelerator
from meshcoord_agent.template.imports import variables
from meshcoord_agent.template.imports.ahead import ImportsAhead
from meshcoord_agent.template.imports.hidden import HiddenModules
from meshcoord_agent.template.imports.tracing import ImportRequest

_OOM_SCORE = Path("/proc/self/oom_score_adj")
_KILL_ME_FIRST = "1000"


class Standby:
    def __init__(
        self, agent: socket.socket, hidden: HiddenModules, request: messages.StartStandby
    ) -> None:
        self._agent = agent
        self._hidden = hidden
        self._variables = request.variables
        self._imports = ImportsAhead(hidden, self._refuse, request.job_began)
        agent.set_inheritable(False)

    def run(self) -> tuple[messages.StartWorker, list[int]]:
        """Serve the agent until told to become a worker. Returns that order and its files."""
        self._imports.touch_template()
        self._hidden.on_mismatch = lambda mismatch: self._refuse(mismatch.reason)
        channel.send(self._agent, messages.Forked(os.getpid()))
        with self._agent, _first_to_be_killed(), no_terminal():
            while True:
                request, fds = channel.receive(self._agent)
                match request:
                    case messages.ImportAhead(module):
                        self._import(module)
                    case messages.Rest():
                        linux.set_title(["meshcoord standby", "ready"])
                    case messages.CheckStandby(new_variables):
                        self._imports.hide()
                        stale = self._why_stale(new_variables)
                        channel.send(self._agent, messages.Checked(stale))
                    case messages.StartWorker():
                        break
                    case _:
                        os._exit(0)
        assert isinstance(request, messages.StartWorker)
        # What a scheduler has sent to every process so far was meant for the earlier workers.
        while signal.sigtimedwait(signal.sigpending(), 0):
            pass
        return request, fds

    def _import(self, request: ImportRequest) -> None:
        linux.set_title(["meshcoord standby", f"importing {request['module']}"])
        gc.disable()  # An import makes many objects and little garbage.
        self._imports.load(request)
        gc.freeze()
        gc.enable()
        channel.send(self._agent, messages.Imported(self._imports.temporary_files))

    def _why_stale(self, new_variables: Mapping[str, str]) -> str | None:
        changed = variables.changes(self._variables, new_variables).keys()
        for item in self._imports.items:
            if name := item.reads.first_of(changed - variables.PER_GENERATION):
                return f"{item.name} read {name}, which has changed"
            if change := item.sources.change():
                return change
        return None

    def _refuse(self, why: str) -> NoReturn:
        refusal = messages.Refused(
            why[:500],
            opened_accelerator=bool(open_accelerator()),
            writes=list(self._hidden.writes),
            temporary_files=self._imports.temporary_files,
        )
        channel.send(self._agent, refusal)
        self._agent.shutdown(socket.SHUT_RD)
        channel.discard_until_closed(self._agent)
        os._exit(0)


@contextlib.contextmanager
def _first_to_be_killed() -> Iterator[None]:
    """Have the kernel kill this process first, if memory runs out before the agent sees it.

    Unlike `nice`, any user can undo this.
    """
    usual = ""
    with contextlib.suppress(OSError):
        usual = _OOM_SCORE.read_text()
        _OOM_SCORE.write_text(_KILL_ME_FIRST)
    yield
    with contextlib.suppress(OSError):
        _OOM_SCORE.write_text(usual)


@contextlib.contextmanager
def no_terminal() -> Iterator[None]:
    """The standard streams belong to the workers that are running. Only stdin is given back."""
    stdin, nothing = os.dup(0), os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(nothing, fd)
    os.close(nothing)
    yield
    os.dup2(stdin, 0)
    os.close(stdin)
