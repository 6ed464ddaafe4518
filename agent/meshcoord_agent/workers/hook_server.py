"""The agent's end of the hooks' connections, which `meshcoord_hooks/link.py` describes."""

from __future__ import annotations

import asyncio
import contextlib
import marshal
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

import psutil

from meshcoord_agent.core import events
from meshcoord_agent.core.events import Handler
from meshcoord_agent.workers.server import peer_of, send_descriptor, unix_server
from meshcoord_hooks import link
from meshcoord_hooks.features import JAX_STEPS, STEPS
from meshcoord_protocol.job import FeatureOff
from meshcoord_protocol.text import one_line

Message = dict[str, Any]
# It serves one connection, and is given the local rank and the pid at its other end.
Serve = Callable[[int, int, asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


async def messages(reader: asyncio.StreamReader) -> AsyncIterator[Message]:
    """They end with the connection, even if its process was killed in the middle of one."""
    with contextlib.suppress(EOFError, OSError):
        while length := int.from_bytes(await reader.readexactly(link.HEADER_BYTES), "big"):
            yield marshal.loads(await reader.readexactly(length))


@dataclass(eq=False)
class Python:
    """One of a worker's Pythons: the script's, a wrapper's or a helper's."""

    pid: int
    handler: Handler = Handler.IDLE
    has_failed: bool = False
    # Its script and exit handlers are through. Only a runtime's teardown can keep it.
    has_ended: bool = False


class HookServer:
    def __init__(
        self, workers: int, emit: Callable[[events.Event], None], step_memory_fd: int
    ) -> None:
        # By local rank, oldest first.
        self.pythons: list[list[Python]] = [[] for _ in range(workers)]
        # By a connection's purpose.
        self.servers: dict[str, Serve] = {"news": self._serve_news, "steps": self._serve_steps}
        self._emit = emit
        self._step_memory_fd = step_memory_fd

    def listening(self, socket_name: str) -> contextlib.AbstractAsyncContextManager[None]:
        return unix_server(socket_name + link.SOCKET_SUFFIX, self._serve)

    def pids_of(self, local_rank: int) -> list[int]:
        return [python.pid for python in self.pythons[local_rank]]

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        pid, _ = peer_of(writer)
        match await anext(messages(reader), None):
            case {"purpose": purpose, "local_rank": local_rank} if local_rank < len(self.pythons):
                if pid or purpose == "steps":  # It is 0 from another pid namespace.
                    await self.servers[purpose](local_rank, pid, reader, writer)

    async def _serve_steps(
        self, local_rank: int, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        send_descriptor(writer, b"\n", self._step_memory_fd)

    async def _serve_news(
        self, local_rank: int, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.pythons[local_rank].append(python := Python(pid))
        try:
            async for message in messages(reader):
                self._hear(local_rank, python, message)
            self._set_handler(local_rank, python, Handler.IDLE)
            if python.has_failed:
                self._emit(events.FailedScriptExited(local_rank, pid))
            else:
                self._emit(events.ScriptExited(local_rank, pid))
        finally:
            self.pythons[local_rank].remove(python)

    def _hear(self, local_rank: int, python: Python, message: Message) -> None:
        match message:
            case {"failed": fields, "has_peers": has_peers}:
                # The failure of a Python that the script has started is the script's to deal with.
                others = set(self.pids_of(local_rank)) - {python.pid}
                if not (others and _descends_from(python.pid, others)):
                    python.has_failed = True
                    self._set_handler(local_rank, python, Handler.CLEANING_UP)
                    raised = events.Raised(**fields, is_uncaught=True)
                    self._emit(events.ScriptFailed(local_rank, raised, python.pid, has_peers))
            case {"cleaned_up": _}:
                self._set_handler(local_rank, python, Handler.IDLE)
            case {"returned": _, "has_peers": has_peers, "has_trained": has_trained}:
                self._emit(events.ScriptReturned(local_rank, python.pid, has_peers, has_trained))
            case {"non_finite": step}:
                self._emit(events.LossNotFinite(local_rank, step))
            case {"ended": _}:
                python.has_ended = True
                self._emit(events.ScriptEnded(local_rank, python.pid))
            case {"handler": state} if not python.has_failed:
                self._set_handler(local_rank, python, Handler[state])
            case {"anew": _}:
                self._emit(events.TrainingBeganAnew())
            case {"off": feature, "why": why}:
                off = FeatureOff(one_line(feature), one_line(why))
                self._emit(events.FeatureWentOff(off, feature in (STEPS.name, JAX_STEPS.name)))

    def _set_handler(self, local_rank: int, python: Python, handler: Handler) -> None:
        if handler is not python.handler:
            python.handler = handler
            busiest = max(each.handler for each in self.pythons[local_rank])
            self._emit(events.HandlerChanged(local_rank, busiest))


def _descends_from(pid: int, others: Collection[int]) -> bool:
    try:
        return any(parent.pid in others for parent in psutil.Process(pid).parents())
    except psutil.Error:
        return True  # It has gone, so its exit will say all.
