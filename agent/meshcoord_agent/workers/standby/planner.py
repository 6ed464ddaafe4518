"""Keeps the standbys' plans up to date, from the best evidence that this host has."""

from __future__ import annotations

import asyncio
import functools
import importlib
from collections.abc import Iterable

from meshcoord_agent.preload.certain_imports import certain_imports
from meshcoord_agent.preload.command import Command
from meshcoord_agent.preload.find_module import is_installed
from meshcoord_agent.preload.script import Script
from meshcoord_agent.preload.select import Preload
from meshcoord_agent.template.imports.origin import package_of
from meshcoord_agent.template.imports.variables import PER_GENERATION, PER_WORKER
from meshcoord_agent.workers.standby import plan
from meshcoord_agent.workers.standby.history import History, value_digests
from meshcoord_agent.workers.standby.import_logs import ImportLogs

# Workers count as training once none has imported for this long. Standbys would slow their start.
_QUIET_SECONDS = 3.0
# What a spare can tell of its workers before it has an assignment.
_KNOWN_TO_SPARES = {"LOCAL_RANK", "LOCAL_WORLD_SIZE"}


class Planner:
    def __init__(self, command: Command, script: Script) -> None:
        # By local rank.
        self.plans: list[list[Preload]] = []
        self._script = script
        self._history = History(command)
        self._history_stamp: object = "unread"
        self._is_installed = functools.cache(lambda name: is_installed(name, command.home))
        self._logs = ImportLogs(0)
        self._logged = 0
        self._workers_went_cold = False
        # Digests of the values that the start before this one had.
        self._earlier_values: frozenset[str] | None = None

    def new_logs(self, workers: int) -> list[int]:
        """A descriptor for each worker of a generation that is starting."""
        self._logs.read()
        if any(self._logs.records):
            self._earlier_values = frozenset(value_digests(self._logs.records))
        self.close()
        self._logs = ImportLogs(workers)
        self.plans, self._logged, self._workers_went_cold = [], -1, False
        self._is_installed.cache_clear()
        return self._logs.fds

    def note_cold_worker(self) -> None:
        """Note that a worker has become a plain Python process, which logs nothing."""
        self._workers_went_cold, self._logged = True, -1

    async def learn_from_workers(self) -> None:
        logs, script = self._logs, self._script
        logs.read()
        logged = sum(map(len, logs.records))
        if logged == self._logged or logs.quiet_seconds < _QUIET_SECONDS:
            return
        self._logged = logged
        importlib.invalidate_caches()
        if self._workers_went_cold:
            self._set([certain_imports(script.actions)] * len(logs.records), PER_GENERATION)
            return
        if self._earlier_values is None:
            self._earlier_values = (await asyncio.to_thread(self._history.load)).values
        plans = (
            plan.from_worker(records, local_rank, script.will_repeat, self._earlier_values)
            for local_rank, records in enumerate(logs.records)
        )
        self._set(plans, PER_GENERATION)
        await asyncio.to_thread(self._history.save, [list(each) for each in logs.records])

    async def learn_as_spare(self, workers: int) -> None:
        """Other hosts with the same home folder may add to the history while we wait."""
        if (stamp := await asyncio.to_thread(self._history.stamp)) == self._history_stamp:
            return
        self._history_stamp = stamp
        seen = await asyncio.to_thread(self._history.load)
        known = plan.from_history(seen.records, self._script.constants)
        self._set(
            [known or certain_imports(self._script.actions)] * workers,
            PER_WORKER - _KNOWN_TO_SPARES,
        )

    def close(self) -> None:
        self._logs.close()

    def _set(self, plans: Iterable[list[Preload]], unknown: frozenset[str]) -> None:
        self.plans = [
            [
                preload.unsure_of(unknown)
                for preload in plan.with_patches(its, self._script.actions)
                if self._is_installed(package_of(preload.module))
            ]
            for its in plans
        ]
