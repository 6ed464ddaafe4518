"""This host's standbys: one for each local rank, made while the job trains or the spare waits."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Collection, Sequence
from typing import NoReturn

from meshcoord_agent.config.options import Options
from meshcoord_agent.config.worker_environment import PER_GENERATION, RESTART_COUNT
from meshcoord_agent.output.agent_log import LogFunction
from meshcoord_agent.processes import channel, messages
from meshcoord_agent.processes.memory import Memory
from meshcoord_agent.processes.messages import WorkerSettings
from meshcoord_agent.processes.oom import OomKills, kills_whole_group
from meshcoord_agent.warm.system_calls import remove_all
from meshcoord_agent.warm.template_process import KeeperProcess, TemplateProcess
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.errors import Error
from meshcoord_protocol.job import Mode

# Workers that have only just started need the cores more, and the more so if they are importing.
_HEAD_START_SECONDS, _LONG_HEAD_START_SECONDS = 0.75, 3.0
# A standby that is still importing pauses at its next module.
_MOST_WAIT_SECONDS = 10.0
_MOST_TRIES = 3


class StandbyProcess:
    """The agent's handle on one."""

    def __init__(self, keeper: KeeperProcess, order: messages.StartStandby) -> None:
        self._keeper, self._local_rank = keeper.channel, order.local_rank
        self._temporary_files: Sequence[str] = ()
        self.channel = _start(keeper, order)

    async def next_message(self) -> messages.Message | None:
        message = await channel.next_message(self.channel)
        if isinstance(message, messages.Paused):
            self._temporary_files = message.temporary_files
        return message

    def discard(self) -> None:
        self.channel.close()
        channel.send(self._keeper, messages.DiscardStandby(self._local_rank))
        remove_all(self._temporary_files)


def _start(
    keeper: KeeperProcess, order: messages.StartStandby | messages.StartStoreAhead
) -> socket.socket:
    ours, theirs = channel.pair()
    with theirs:
        channel.send(keeper.channel, order, [theirs.fileno(), ours.fileno()])
    return ours


class Standbys:
    def __init__(self, options: Options, template: TemplateProcess, say: LogFunction) -> None:
        self._options = options
        self._template = template
        self._say = say
        self._said: set[str] = set()
        self._tasks = BackgroundTasks(self._on_crash)
        self._has_begun = False
        self._keeper: KeeperProcess | None = None
        self._processes: dict[int, StandbyProcess] = {}
        # The places in the opening that standbys must not pass, and why.
        self._limits: dict[str, str] = {}

    async def take_keeper(self, workers: Sequence[WorkerSettings]) -> KeeperProcess | None:
        """The keeper that holds the standbys, less those that don't fit these workers."""
        try:
            await self._stop_task()
            if not self._keeper or not await self._check_all(self._keeper, workers):
                return None
            for process in self._processes.values():
                process.channel.close()  # The keeper has a copy, to hand the standby its job.
            keeper, self._keeper, self._processes = self._keeper, None, {}
            return keeper
        finally:
            self._discard_all()

    def follow_workers(self, workers: Sequence[WorkerSettings]) -> None:
        """Prepare to succeed workers that are about to start, and that will most likely fail."""
        count = {RESTART_COUNT: str(int(workers[0].variables[RESTART_COUNT]) + 1)}
        next_ones = [each._replace(variables=each.variables | count) for each in workers]
        self._begin(next_ones, PER_GENERATION - count.keys())

    def wait_as_spare(self) -> None:
        if not self._has_begun:
            options = self._options
            workers = 1 if options.join.spec.mode is Mode.SPMD else options.join.host.devices
            local_ranks = (0 if options.virtual_local_rank else each for each in range(workers))
            known = [{"LOCAL_RANK": str(n), "LOCAL_WORLD_SIZE": str(workers)} for n in local_ranks]
            self._begin([WorkerSettings(k, []) for k in known], options.per_worker - set(known[0]))

    async def close(self) -> None:
        await self._stop_task()
        self._discard_all()

    # Making and keeping them.

    def _begin(self, workers: Sequence[WorkerSettings], unknown: Collection[str]) -> None:
        self._has_begun = True
        self._tasks.start(self._run(workers, unknown))

    def _on_crash(self, error: BaseException) -> None:
        self._discard_all()
        log_crash(error)

    async def _run(self, workers: Sequence[WorkerSettings], unknown: Collection[str]) -> None:
        """Keep standbys ready. Whatever goes wrong here, the job goes on without them."""
        memory, template = Memory(), self._template
        try:
            await asyncio.sleep(_HEAD_START_SECONDS)
            keeper = self._keeper = await template.new_keeper()
            if not template.loaded.is_final:
                await asyncio.sleep(_LONG_HEAD_START_SECONDS - _HEAD_START_SECONDS)
            if not template.is_warm or not await self._await_room(memory):
                return
            if self._options.imports_torch and not template.loaded.has_store:
                _start(keeper, messages.StartStoreAhead()).close()
            orders = (
                messages.StartStandby(local_rank, *settings, sorted(unknown), self._limits)
                for local_rank, settings in enumerate(workers)
            )
            keeping = [asyncio.create_task(self._keep(keeper, order)) for order in orders]
            try:
                await _watch(memory, keeping)
            finally:
                for task in keeping:
                    task.cancel()
                await asyncio.gather(*keeping, return_exceptions=True)
        except (Error, OSError) as why:
            self._discard_all()
            self._say(f"giving up the standbys, so the next restart is slower: {why}")

    async def _await_room(self, memory: Memory) -> bool:
        if kills_whole_group():
            if not self._template.loaded.is_final:
                self._say_once("starting no standbys: their memory could get the container killed")
            return False
        # Starting needs twice the room, so that standbys don't come only to go.
        if shortage := memory.shortage(reserves=2):
            self._say_once(f"starting no standbys while {shortage}", topic="memory")
        while memory.shortage(reserves=2):
            await asyncio.sleep(1)
        return True

    async def _keep(self, keeper: KeeperProcess, order: messages.StartStandby) -> NoReturn:
        """Start one. If it gets too far, start another that will pause in time."""
        oom_kills, tries = OomKills(), 1
        process = self._processes[order.local_rank] = StandbyProcess(keeper, order)
        while True:
            match await process.next_message():
                case messages.Paused(why) if why:
                    self._say_once(f"not running all of the script's imports ahead: {_short(why)}")
                case messages.Paused():
                    pass
                case messages.Refused(why, place):
                    self._limits[place if tries < _MOST_TRIES else ""] = why
                    process.discard()
                    process = self._processes[order.local_rank] = StandbyProcess(keeper, order)
                    tries += 1
                case _:
                    for_what = " for its memory" if oom_kills.lately() else ""
                    raise Error(f"one of them was killed{for_what}")

    # Handing them over.

    async def _check_all(self, keeper: KeeperProcess, workers: Sequence[WorkerSettings]) -> bool:
        checks = (self._check(local_rank, workers) for local_rank in list(self._processes))
        is_fresh, *reasons = await asyncio.gather(self._template.check(keeper), *checks)
        if is_fresh and (reason := next(filter(None, reasons), None)):
            self._say(f"not using a standby: {reason}", is_routine=True)
        return bool(is_fresh)

    async def _check(self, local_rank: int, workers: Sequence[WorkerSettings]) -> str | None:
        process, why = self._processes[local_rank], None
        if local_rank < len(workers):
            channel.send(process.channel, messages.CheckStandby(*workers[local_rank]))
            why = "it didn't answer"
            with contextlib.suppress(asyncio.TimeoutError):
                why = await asyncio.wait_for(self._why_stale(process), _MOST_WAIT_SECONDS)
            if not why:
                return None
        self._processes.pop(local_rank).discard()
        return why

    async def _why_stale(self, process: StandbyProcess) -> str | None:
        while isinstance(message := await process.next_message(), messages.Paused):
            pass
        if not isinstance(message, messages.Checked | messages.Refused):
            return "it has died"
        if message.why and message.place:
            self._limits[message.place] = message.why
        return message.why

    async def _stop_task(self) -> None:
        self._has_begun = False
        await self._tasks.cancel_and_wait()

    def _discard_all(self) -> None:
        while self._processes:
            self._processes.popitem()[1].discard()
        if self._keeper:
            self._keeper.channel.close()  # It ends whatever is below it.
            self._keeper = None

    def _say_once(self, message: str, topic: str = "") -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            self._say(message)


async def _watch(memory: Memory, tasks: Sequence[asyncio.Task[NoReturn]]) -> NoReturn:
    """Raise once memory is short, or as one of the tasks does."""
    while True:
        shortage, pause = memory.look()
        if shortage:
            raise Error(str(shortage))
        ended, _ = await asyncio.wait(tasks, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            task.result()


def _short(text: str) -> str:
    return re.sub(r"/\S*-packages/", "", text).replace(os.getcwd() + os.sep, "")
