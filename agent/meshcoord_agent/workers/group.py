"""One generation's workers on this host: which are alive, and how the others ended."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from meshcoord_agent.core.exit_diagnosis import Diagnosis, diagnose, from_report, last_lines
from meshcoord_agent.output.log_files import read_error_file
from meshcoord_agent.workers.oom import OomKills
from meshcoord_protocol.failure import Exits, Failure, FailureKind
from meshcoord_protocol.failure_priority import likelier_cause
from meshcoord_protocol.job import Assignment, Worker
from meshcoord_protocol.worker import Raised


class Crew:
    """Everything is by local rank."""

    def __init__(self, assignment: Assignment, host: str, on_change: Callable[[], None]) -> None:
        self.ranks = assignment.ranks
        self.workers: dict[int, Worker] = {}
        self.output_tail: dict[int, Callable[[], list[Future[bytes]]]] = {}
        self.error_files: dict[int, Path | None] = {}
        self.raised: dict[int, Raised] = {}
        # We have signalled these, so however they end, it is neither a failure nor a finish.
        self.signalled: set[int] = set()
        self.failure: Failure | None = None
        self.oom_kills = OomKills()
        self._generation = assignment.generation
        self._host = host
        self._on_change = on_change
        self._exited: set[int] = set()
        self._clean: list[int] = []
        self._failed: dict[int, bool] = {}

    @property
    def living(self) -> list[int]:
        return [local_rank for local_rank in self.workers if local_rank not in self._exited]

    @property
    def have_all_exited(self) -> bool:
        return len(self._exited) == len(self.ranks)

    @property
    def have_finished(self) -> bool:
        return len(self._clean) == len(self.ranks)

    @property
    def exits(self) -> Exits:
        victims = tuple(rank for rank, lost_peer in self._failed.items() if lost_peer)
        failed = tuple(rank for rank, lost_peer in self._failed.items() if not lost_peer)
        return Exits(tuple(self._clean), victims, failed)

    async def on_exit(self, local_rank: int, status: int, was_asked: bool) -> None:
        if status == 0:
            self.raised.pop(local_rank, None)
            if not was_asked and local_rank not in self.signalled:
                self._clean.append(self.ranks[local_rank])
        elif local_rank not in self.signalled:
            stdout, stderr = await self._tails(local_rank)
            raised = self.raised.pop(local_rank, None) or read_error_file(
                self.error_files[local_rank]
            )
            how = diagnose(status, stderr, raised)
            if raised and how.kind is FailureKind.EXCEPTION and b"Traceback" not in stderr:
                stderr = raised.traceback.encode()
            output = last_lines(stdout, stderr, how.kind)
            if how.could_be_oom and self.oom_kills.lately():
                how = Diagnosis(FailureKind.OOM, "the kernel killed it", how.exit_code)
            self.fail(local_rank, how, output)
        self._exited.add(local_rank)

    async def on_dying(self, local_rank: int) -> None:
        """Python takes a while to exit. A worker that has lost a peer needn't be waited for."""
        if local_rank in self.output_tail:
            stdout, stderr = await self._tails(local_rank)
            how = diagnose(1, stderr, self.raised.get(local_rank))
            if how.lost_peer and local_rank not in self.signalled | self._exited:
                self.fail(local_rank, how, last_lines(stdout, stderr, how.kind))

    async def _tails(self, local_rank: int) -> tuple[bytes, bytes]:
        words = [asyncio.wrap_future(tail) for tail in self.output_tail[local_rank]()]
        await asyncio.wait(words, timeout=1)  # The console may be stuck behind its reader.
        *stdout, stderr = (tail.result() if tail.done() else b"" for tail in words)
        return b"".join(stdout), stderr

    def blame_those_who_raised(self) -> None:
        """They were already failing when we ended them."""
        for local_rank, raised in self.raised.items():
            how = from_report(raised)
            self.fail(local_rank, how, last_lines(b"", raised.traceback.encode(), how.kind))

    def fail(self, local_rank: int | None, how: Diagnosis, output: tuple[str, ...] = ()) -> None:
        rank = None if local_rank is None else self.ranks[local_rank]
        if rank is not None:
            self._failed[rank] = how.lost_peer
        failure = Failure(
            self._generation,
            how.kind,
            self._host,
            rank,
            how.detail,
            how.exit_code,
            how.lost_peer,
            output,
        )
        if (likelier := likelier_cause(self.failure, failure)) is not self.failure:
            self.failure = likelier
            self._on_change()
