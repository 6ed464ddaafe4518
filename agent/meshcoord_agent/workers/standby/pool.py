"""This host's standbys: one for each local rank, made while the job trains or the spare waits."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NoReturn

from meshcoord_agent.config.options import Options
from meshcoord_agent.output.agent_log import LogFunction
from meshcoord_agent.preload.script import Script
from meshcoord_agent.preload.select import Preload
from meshcoord_agent.template.imports.variables import PER_GENERATION, changes
from meshcoord_agent.workers.memory import Memory
from meshcoord_agent.workers.spawn_requests import WorkerSettings, spare_settings
from meshcoord_agent.workers.standby import plan
from meshcoord_agent.workers.standby.plan import ImportRefusal
from meshcoord_agent.workers.standby.planner import Planner
from meshcoord_agent.workers.standby.process import Died, StandbyProcess
from meshcoord_agent.workers.template_process import KeeperProcess, TemplateProcess
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_common.condition import Condition
from meshcoord_protocol.errors import Error

_POLL_SECONDS = 0.25
# Workers that have only just been forked need the cores more.
_HEAD_START_SECONDS = 0.75

Learn = Callable[[], Awaitable[None]]


class Standbys:
    def __init__(
        self, options: Options, template: TemplateProcess, script: Script, say: LogFunction
    ) -> None:
        self._options = options
        self._template = template
        self._script = script
        self._say = say
        self._said: set[str] = set()
        self._planner = Planner(options.command, script)
        self._plans_changed = Condition()
        self._tasks = BackgroundTasks(self._on_crash)
        self._has_begun = False
        self._keeper: KeeperProcess | None = None
        self._processes: dict[int, StandbyProcess] = {}
        self._refusals: dict[str, ImportRefusal] = {}
        self._job_began = math.inf

    async def take_keeper(self, workers: Sequence[WorkerSettings]) -> KeeperProcess | None:
        """The keeper that holds the standbys, less those that don't fit these workers."""
        try:
            await self._stop_task()
            if not self._keeper or not await self._check_all(self._keeper, workers):
                return None
            for process in self._processes.values():
                process.close()
            keeper, self._keeper, self._processes = self._keeper, None, {}
            return keeper
        finally:
            self._discard_all()

    def follow_workers(self, workers: Sequence[WorkerSettings]) -> list[int]:
        """Prepare to succeed workers that are about to start. It returns their import logs."""
        self._refusals = {name: each for name, each in self._refusals.items() if each.is_lasting}
        self._job_began = time.time()
        logs = self._planner.new_logs(len(workers))
        self._begin(workers, self._planner.learn_from_workers)
        return logs

    def wait_as_spare(self) -> None:
        if not self._has_begun:
            workers = spare_settings(self._options)
            learn = partial(self._planner.learn_as_spare, len(workers))
            self._begin(workers, learn)

    def on_mismatch(self, module: str, reason: str) -> None:
        """Leave out an import that was made ahead, and that a worker has found not to fit."""
        self._planner.note_cold_worker()
        if module and not self._template.preloads(module):
            self._leave_out(module, ImportRefusal(reason, is_lasting=True))

    async def close(self) -> None:
        await self._stop_task()
        self._discard_all()
        self._planner.close()

    # Making and keeping them.

    def _begin(self, workers: Sequence[WorkerSettings], learn: Learn) -> None:
        self._has_begun = True
        self._tasks.start(self._run(workers, learn))

    def _on_crash(self, error: BaseException) -> None:
        self._discard_all()
        log_crash(error)

    async def _run(self, workers: Sequence[WorkerSettings], learn: Learn) -> None:
        """Keep standbys ready. Whatever goes wrong here, the job goes on without them."""
        memory = Memory()
        try:
            while True:
                await asyncio.sleep(_HEAD_START_SECONDS)
                self._keeper = await self._template.new_keeper()
                # Even with nothing to import, they spare the next start its forks.
                if self._template.forks_workers and not memory.shortage(reserves=2):
                    for local_rank, settings in enumerate(workers):
                        self._process(self._keeper, local_rank, settings)
                await self._await_need(memory, learn)
                await self._keep(self._keeper, workers, memory, learn)
                self._discard_all()
        except (Died, Error, OSError) as why:
            self._discard_all()
            self._say(f"giving up the standbys, so the next restart is slower: {why}")

    async def _await_need(self, memory: Memory, learn: Learn) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await learn()
            modules = {
                each.module for its in self._planner.plans for each in its if not each.within
            }
            if not self._template.forks_workers or all(map(self._template.preloads, modules)):
                continue
            # Starting needs twice the room, so that standbys don't come only to go.
            if not (shortage := memory.shortage(reserves=2)):
                return
            self._say_once("memory", f"starting no standbys while {shortage}")

    async def _keep(
        self, keeper: KeeperProcess, workers: Sequence[WorkerSettings], memory: Memory, learn: Learn
    ) -> None:
        """Feed the standbys and watch the memory, until the keeper's template is replaced."""
        if not self._template.is_current(keeper):
            return
        feeds = [asyncio.create_task(self._feed(keeper, *each)) for each in enumerate(workers)]
        report = asyncio.create_task(self._learn_on(learn))
        try:
            while self._template.is_current(keeper):
                shortage, pause = memory.look()
                if shortage:
                    raise Error(str(shortage))
                ended, _ = await asyncio.wait([*feeds, report], timeout=pause)
                for task in ended:
                    task.result()
        finally:
            for task in (*feeds, report):
                task.cancel()
            await asyncio.gather(*feeds, report, return_exceptions=True)

    async def _learn_on(self, learn: Learn) -> NoReturn:
        """Update the plans. It runs apart, so a slow home folder can't delay the memory check."""
        while True:
            await asyncio.sleep(4 * _POLL_SECONDS)
            before = self._planner.plans
            await learn()
            if self._planner.plans is not before:
                self._plans_changed.changed()

    async def _feed(
        self, keeper: KeeperProcess, local_rank: int, settings: WorkerSettings
    ) -> NoReturn:
        """Have one standby import all that its plan has, now and as the plan grows."""
        while True:
            process = self._process(keeper, local_rank, settings)
            while await self._import_all(process, (plans := self._planner.plans)[local_rank]):
                await self._rest(process, plans)
            self._processes.pop(local_rank).discard()

    def _process(
        self, keeper: KeeperProcess, local_rank: int, settings: WorkerSettings
    ) -> StandbyProcess:
        if local_rank not in self._processes:
            process = StandbyProcess(keeper, local_rank, settings, self._job_began)
            self._processes[local_rank] = process
        return self._processes[local_rank]

    async def _import_all(self, process: StandbyProcess, preloads: Sequence[Preload]) -> bool:
        """Make a standby's imports. False if it refused one, and must be made again without it."""
        for preload in plan.without(preloads, self._refusals):
            if preload.module not in process.loaded and (refusal := await process.load(preload)):
                self._leave_out(preload.module, refusal)
                return False
        return True

    async def _rest(self, process: StandbyProcess, plans: list[list[Preload]]) -> None:
        process.rest()
        while not await self._plans_changed.until(lambda: self._planner.plans is not plans, 1):
            process.check_on()

    def _leave_out(self, module: str, refusal: ImportRefusal) -> None:
        self._refusals[module] = refusal
        self._say_once(module, f"not importing {module} ahead of a restart: {refusal.why}")

    # Handing them over.

    async def _check_all(self, keeper: KeeperProcess, workers: Sequence[WorkerSettings]) -> bool:
        if await asyncio.to_thread(self._script.settings_have_changed):
            self._say("not using the standbys: the script now sets other variables")
            return False
        checks = (self._check(local_rank, workers) for local_rank in list(self._processes))
        is_fresh, *reasons = await asyncio.gather(self._template.check(keeper), *checks)
        if is_fresh and (reason := next(filter(None, reasons), None)):
            self._say(f"not using a standby: {reason}", is_routine=True)
        return bool(is_fresh)

    async def _check(self, local_rank: int, workers: Sequence[WorkerSettings]) -> str | None:
        process, why = self._processes[local_rank], None
        if local_rank < len(workers):
            settings = workers[local_rank]
            if not (
                why := self._why_unsure(process, settings) or await process.why_stale(settings)
            ):
                return None
        self._processes.pop(local_rank).discard()
        return why

    def _why_unsure(self, process: StandbyProcess, settings: WorkerSettings) -> str | None:
        """The script may work a value out from its rank, which no standby can see it do."""
        moved = changes(process.settings.variables, settings.variables).keys() - PER_GENERATION
        computed = {
            name
            for preload in process.loaded.values()
            for name, _ in preload.settings.items() - self._script.constants
            if name not in preload.uncertain
        }
        if moved and computed:
            return f"{min(moved)} has changed, and the script works out {min(computed)}"
        return None

    async def _stop_task(self) -> None:
        self._has_begun = False
        await self._tasks.cancel_and_wait()

    def _discard_all(self) -> None:
        while self._processes:
            self._processes.popitem()[1].discard()
        if self._keeper:
            self._keeper.channel.close()  # It ends whatever is below it.
            self._keeper = None

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(message)
