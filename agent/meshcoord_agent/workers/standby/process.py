"""The agent's handle on one standby process."""

from __future__ import annotations

import contextlib
import select
import time

from meshcoord_agent.preload.select import Preload
from meshcoord_agent.template import channel, messages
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
        self, keeper: KeeperProcess, local_rank: int, settings: WorkerSettings, job_began: float
    ) -> None:
        self.settings = settings
        self.loaded: dict[str, Preload] = {}
        self._keeper = keeper.channel
        self._local_rank = local_rank
        self._pid: int | None = None
        self._temporary_files: list[str] = []
        self._oom_kills = OomKills()
        self._channel, theirs = channel.pair()
        with theirs:
            request = messages.StartStandby(
                local_rank, settings.variables, settings.cpus, job_began
            )
            channel.send(keeper.channel, request, [theirs.fileno(), self._channel.fileno()])

    async def load(self, preload: Preload) -> ImportRefusal | None:
        self.loaded[preload.module] = preload
        channel.send(self._channel, messages.ImportAhead(preload.as_request()))
        match await self._reply(messages.Imported, _MOST_IMPORT_SECONDS):
            case messages.Refused(why, opened_accelerator, writes):
                return ImportRefusal(why, tuple(writes), is_lasting=opened_accelerator)
            case messages.Imported():
                return None
        if self._oom_kills.lately():
            raise Died("one of them was killed for its memory")
        return ImportRefusal("it ended the process")

    def rest(self) -> None:
        """Tell it that there is nothing more to import for now, which it shows in `ps`."""
        channel.send(self._channel, messages.Rest())

    def check_on(self) -> None:
        """Raise Died if a resting standby has gone, or a library's thread has opened a device."""
        if self._pid and (device := open_accelerator(self._pid)):
            raise Died(f"one of them opened {device}")
        hangups = select.poll()
        hangups.register(self._channel, select.POLLHUP)
        if hangups.poll(0):
            raise Died("one of them was killed")

    async def why_stale(self, settings: WorkerSettings) -> str | None:
        """Why it can't be the worker with these settings, or None. This ends its imports."""
        channel.send(self._channel, messages.CheckStandby(settings.variables))
        match await self._reply(messages.Checked, _MOST_WAIT_SECONDS):
            case messages.Checked(why_stale):
                return why_stale
            case messages.Refused(why):
                return why
        return "it has died"

    def close(self) -> None:
        """Close our end of the channel. The keeper has a copy, to hand the standby its job."""
        self._channel.close()

    def discard(self) -> None:
        self.close()
        channel.send(self._keeper, messages.DiscardStandby(self._local_rank))
        remove_all(self._temporary_files)

    async def _reply(self, wanted: type, seconds: float) -> messages.Message | None:
        """The next message of this type, or a refusal, or None if the standby has died."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                message = await channel.next_message(self._channel, _ACCELERATOR_POLL_SECONDS)
                if isinstance(message, messages.Forked):
                    self._pid = message.pid
                if isinstance(message, messages.Imported | messages.Refused):
                    self._temporary_files = list(message.temporary_files)
                if message is None or isinstance(message, (wanted, messages.Refused)):
                    return message
            if self._pid and (device := open_accelerator(self._pid)):
                return messages.Refused(f"it opened {device}", opened_accelerator=True)
        return messages.Refused(f"its import took more than {seconds:g} s")
