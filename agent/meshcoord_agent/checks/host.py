"""The agent's part in a check: it has the checker do each round, and tells the coordinator."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import asdict, replace

from meshcoord_agent.config.options import Options
from meshcoord_agent.network.interfaces import gloo_variables, ip_of_hostname
from meshcoord_agent.network.ports import reserve_port
from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_protocol.agent import Check, CheckResult, Measurement, Order, Prepare, Start, Welcome
from meshcoord_protocol.job import Assignment, Mode, Rendezvous
from meshcoord_protocol.text import one_line

# The working directory must not be on the path.
_BOOT = "import sys; del sys.path[0]; from meshcoord_agent.checks.checker import main; main()"


class Checks:
    def __init__(self, options: Options, send: Callable[[CheckResult], None]) -> None:
        self._options = options
        self._send = send
        self._order: Check | None = None
        self._result: CheckResult | None = None
        self._checker: asyncio.subprocess.Process | None = None
        self._port: socket.socket | None = None
        self._rounds, self._reaping = BackgroundTasks(log_crash), BackgroundTasks(log_crash)

    def on_order(self, order: Order) -> None:
        match order:
            case Prepare() | Start() | Check(is_over=True):
                self._end()
            case Welcome() if self._result:
                self._send(self._result)
            case Check() if order != self._order:
                if self._order and not self._result:
                    self._kill()
                self._order, self._result = order, None
                self._rounds.start(self._do(order))

    async def close(self) -> None:
        self._end()
        await self._reaping.wait()

    def _end(self) -> None:
        self._kill()
        self._order = self._result = None
        if self._port:
            self._port.close()
            self._port = None

    def _kill(self) -> None:
        self._rounds.cancel()
        if checker := self._checker:
            with contextlib.suppress(OSError):
                os.killpg(checker.pid, signal.SIGKILL)
            self._checker = None
            self._reaping.start(checker.communicate())

    async def _do(self, order: Check) -> None:
        try:
            wanted = self._options.rendezvous_port.number
            self._port = self._port or reserve_port(order.address, wanted)
            result = replace(await self._ask_checker(order), port=self._port.getsockname()[1])
        except OSError as error:
            result = CheckResult(order.number, f"it can't run the check: {error.strerror}")
        self._result = result
        self._send(result)

    async def _ask_checker(self, order: Check) -> CheckResult:
        spec = self._options.join.spec
        task = asdict(order) | {
            "runtime": spec.runtime.value if spec.check else None,
            "device": spec.device.value,
            "health_check": self._options.health_check,
        }
        checker = self._checker = self._checker or await self._start_checker(order)
        assert checker.stdin
        assert checker.stdout
        checker.stdin.write(json.dumps(task).encode() + b"\n")
        answer = json.loads(await checker.stdout.readline() or '{"error": "its checker died"}')
        if not answer.get("goes_on"):
            self._checker = None
            self._reaping.start(checker.communicate())
        measurements = tuple(Measurement(*each) for each in answer.get("measurements", ()))
        return CheckResult(order.number, one_line(answer["error"]), measurements=measurements)

    async def _start_checker(self, order: Check) -> asyncio.subprocess.Process:
        """With the variables and devices that this host's workers would have."""
        options, there = self._options, Rendezvous(order.address, 0, False)
        named = await asyncio.to_thread(ip_of_hostname) if order.address_is_doubtful else None
        devices, mesh = options.join.host.devices, options.join.spec.mesh
        ours = Assignment(
            0, mesh, Mode.SPMD, 0, 1, 0, devices, order.address, there, 0, order.accelerators
        )
        environment = options.environment | gloo_variables(named or order.address)
        if options.join.spec.check:
            environment |= options.inventory.variables(ours, 0) | {"OMP_NUM_THREADS": "1"}
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", _BOOT),
            env=environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
