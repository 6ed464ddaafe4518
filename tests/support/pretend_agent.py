"""The real agent's link, with nothing behind it. Its workers start, fail and finish at once."""

import asyncio

from meshcoord_agent.connection.stream import CoordinatorStream
from meshcoord_protocol.agent import Halt, HostStatus, Join, Prepare, Stage, Start
from meshcoord_protocol.failure import Failure, FailureKind
from meshcoord_protocol.job import Host, JobSpec, Outcome, Rendezvous


class PretendAgent:
    def __init__(self, coordinators, job, failures=0):
        join = Join(job, JobSpec(max_restarts=failures, restart_backoff=0), Host("a", "agent", 8))
        self._link = CoordinatorStream(coordinators, join, self.on_order, self.on_error)
        self._failures = failures
        self._outcome = asyncio.get_running_loop().create_future()

    async def run(self):
        linked = asyncio.create_task(self._link.run())
        await asyncio.wait([linked, self._outcome], return_when=asyncio.FIRST_COMPLETED)
        if linked.done():
            linked.result()
        await self._link.flush(timeout=60)
        linked.cancel()
        assert self._outcome.result().exit_code == 0

    def on_order(self, order):
        send = self._link.send
        match order:
            case Prepare(generation, address):
                send(HostStatus(generation, Stage.IDLE, Rendezvous(address, 1, True)))
            case Start(given) if given.generation < self._failures:
                failure = Failure(given.generation, FailureKind.EXIT, "a", 0, "code 1", 1)
                send(HostStatus(given.generation, Stage.RUNNING, failure=failure))
            case Start(given):
                send(HostStatus(given.generation, Stage.FINISHED))
            case Halt(generation):
                send(HostStatus(generation, Stage.HALTED))
            case Outcome():
                self._outcome.set_result(order)

    def on_error(self, error):
        raise error
