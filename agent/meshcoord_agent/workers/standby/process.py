"""The agent's hold on one standby process."""

from __future__ import annotations

import contextlib
import select
import time
from dataclasses import asdict

from meshcoord_agent.preload.select import Preload
from meshcoord_agent.template import channel
from meshcoord_agent.template.channel import Message
from meshcoord_agent.template.fork_safety import open_accelerator
from meshcoord_agent.template.imports.audit import remove_all
from meshcoord_agent.workers.oom import OomKills
from meshcoord_agent.workers.spawn_requests import WorkerSettings
from meshcoord_agent.workers.standby.plan import ImportRefusal
from meshcoord_agent.workers.template_process import KeeperProcess

# A driver opens its device well before it takes any of the device's memory.
_ACCELERATOR_POLL_SECONDS = 0.02
_MOST_IMPORT_SECONDS = 300.0
# For an import that is under way when the standby is needed. The worker would have to make it too.
_MOST_WAIT_SECONDS = 30.0


class Died(Exception):
    """A standby has ended for no fault of an import's, most likely for its memory."""


class StandbyProcess:
    def __init__(
        self, keeper: KeeperProcess, local_rank: int, place: WorkerSettings, job_began: float
    ) -> None:
        self.place = place
        self.loaded: dict[str, Preload] = {}
        self._keeper = keeper.channel
        self._local_rank = local_rank
        self._pid: int | None = None
        self._temporary_files: list[str] = []
        self._oom_kills = OomKills()
        self._channel, theirs = channel.pair()
        with theirs:
            request = {"standby": local_rank, "job_began": job_began, **place._asdict()}
            channel.send(keeper.channel, request, [theirs.fileno(), self._channel.fileno()])

    async def load(self, preload: Preload) -> ImportRefusal | None:
        self.loaded[preload.module] = preload
        channel.send(self._channel, {"import": asdict(preload)})
        match await self._reply(("imported", "refused"), _MOST_IMPORT_SECONDS):
            case {"event": "refused", "why": why, "writes": writes}:
                return ImportRefusal(
                    why, tuple(writes), is_lasting=why.startswith("it opened /dev/")
                )
            case {"event": "imported"}:
                return None
        if self._oom_kills.lately():
            raise Died("one of them was killed for its memory")
        return ImportRefusal("it ended the process")

    def rest(self) -> None:
        """It has nothing more to import for now, which it shows in `ps`."""
        channel.send(self._channel, {"rest": True})

    def check_on(self) -> None:
        """For while it rests, when only a library's thread can do anything in it."""
        if self._pid and (device := open_accelerator(self._pid)):
            raise Died(f"one of them opened {device}")
        hangups = select.poll()
        hangups.register(self._channel, select.POLLHUP)
        if hangups.poll(0):
            raise Died("one of them was killed")

    async def why_stale(self, place: WorkerSettings) -> str | None:
        """None if it can be the worker in this place. It imports no more after this."""
        channel.send(self._channel, {"check": place.variables})
        match await self._reply(("checked", "refused"), _MOST_WAIT_SECONDS):
            case {"event": "checked", "stale": stale}:
                return str(stale) if stale else None
            case {"event": "refused", "why": why}:
                return str(why)
        return "it has died"

    def close(self) -> None:
        """The keeper has a copy of the channel, through which it hands the standby its job."""
        self._channel.close()

    def discard(self) -> None:
        self.close()
        channel.send(self._keeper, {"discard": self._local_rank})
        remove_all(self._temporary_files)

    async def _reply(self, events: tuple[str, ...], seconds: float) -> Message | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                message = await channel.next_message(self._channel, _ACCELERATOR_POLL_SECONDS)
                if message:
                    self._pid = message.get("pid", self._pid)
                    self._temporary_files = message.get("temporary", self._temporary_files)
                if message is None or message["event"] in events:
                    return message
            if self._pid and (device := open_accelerator(self._pid)):
                return {"event": "refused", "why": f"it opened {device}", "writes": []}
        return {"event": "refused", "why": f"its import took more than {seconds:g} s", "writes": []}
