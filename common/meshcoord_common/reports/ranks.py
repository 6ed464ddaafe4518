"""Each rank of a host, and what it is doing. The page, the JSON and the terminal all show this."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshcoord_protocol.failure import Verdict
from meshcoord_protocol.job import Mode, Worker, devices_of_worker, ranks_of_host
from meshcoord_protocol.operator import HostStage, HostState, HostView
from meshcoord_protocol.stalls import Stuck
from meshcoord_protocol.text import TextEnum


class RankState(TextEnum):
    """What a rank may be doing. The page has a colour for each, and relies on their order."""

    WAITING = "waiting"
    STARTING = "starting"
    STARTED = "started"
    INITIALIZING = "initializing"
    INITIALIZED = "initialized"
    STALLED = "stalled"
    # In a job that is stuck: those that wait, and those for which they do.
    BLOCKED = "blocked"
    HUNG = "hung"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FINISHED = "finished"
    UNREACHABLE = "unreachable"
    LOST = "lost"
    DRAINED = "drained"
    VICTIM = "victim"
    SUSPECT = "suspect"
    FAILED = "failed"


class RankView(NamedTuple):
    rank: int
    local_rank: int
    worker: Worker | None
    state: RankState
    # Which of the host's devices it owns, and where each is in the mesh.
    devices: range
    positions: Sequence[int]


class RankViews:
    def __init__(
        self, mode: Mode, generation: int, verdict: Verdict | None, stuck: Stuck | None
    ) -> None:
        """The verdict counts only if it is about this generation."""
        self._mode = mode
        is_current = verdict and verdict.cause.generation == generation
        self._blamed = _named_in(verdict) if verdict and is_current else {}
        if stuck:
            self._blamed |= {r: RankState.BLOCKED for some in stuck.waiters for r in some.ranks}
            self._blamed |= dict.fromkeys(stuck.ranks, RankState.HUNG)

    def of(self, host: HostView) -> Iterator[RankView]:
        if host.first_device is None:
            return
        workers = {worker.local_rank: worker for worker in host.workers}
        ranks = ranks_of_host(self._mode, host.host_rank, host.first_device, host.devices)
        for local_rank, rank in enumerate(ranks):
            worker = workers.get(local_rank)
            devices = devices_of_worker(self._mode, local_rank, host.devices)
            # The worker knows best: a TPU may have chosen the positions.
            reported = worker.report.positions if worker and worker.report else ()
            positions = reported or [host.first_device + device for device in devices]
            state = self._state(host, rank, worker)
            yield RankView(rank, local_rank, worker, state, devices, positions)

    def _state(self, host: HostView, rank: int, worker: Worker | None) -> RankState:
        if host.state in (HostState.LOST, HostState.DRAINED, HostState.UNREACHABLE):
            return RankState(host.state.value)
        if rank in self._blamed:
            return self._blamed[rank]
        if rank in host.exits.failed:
            return RankState.FAILED
        if rank in host.exits.victims:
            return RankState.VICTIM
        if rank in host.exits.clean:
            return RankState.FINISHED
        if host.stage is HostStage.STARTED and worker and worker.report:
            return RankState.INITIALIZED
        if host.stage is HostStage.STARTED and worker and worker.called_init:
            return RankState.INITIALIZING
        return RankState(host.stage.value) if host.stage else RankState.WAITING


def _named_in(verdict: Verdict) -> dict[int, RankState]:
    states = dict.fromkeys(verdict.victims.first, RankState.VICTIM)
    states |= dict.fromkeys(verdict.suspects.first, RankState.SUSPECT)
    cause = verdict.cause
    if cause.rank is not None and not (verdict.suspects or cause.lost_peer):
        states[cause.rank] = RankState.FAILED
    return states
