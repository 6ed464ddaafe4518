"""What the operator commands use. Its answers are the JSON that they print."""

from __future__ import annotations

import codecs
import gzip
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from meshcoord._operator.leader_rpc import LeaderRpc
from meshcoord._operator.routing import Routing
from meshcoord_common.reports.status_json import Json, describe, summarize
from meshcoord_common.reports.verdict_json import cause_json, stack_json, why_json
from meshcoord_common.rpc.credentials import find_token
from meshcoord_common.rpc.tls import File, Tls
from meshcoord_common.rpc.transport import Unreachable
from meshcoord_protocol.codec import decode, encode
from meshcoord_protocol.errors import Unauthenticated, Unavailable, UsageError
from meshcoord_protocol.failure import Stack
from meshcoord_protocol.job import (
    Layout,
    Outcome,
)
from meshcoord_protocol.limits import (
    MAX_DEVICES_PER_HOST,
    MAX_GENERATION,
    MAX_HOSTS,
    MAX_PROFILED_STEPS,
    check_name,
    check_range,
)
from meshcoord_protocol.operator import Event, JobStatus, Log, LogRequest, RestartRequest
from meshcoord_protocol.v1 import operator_pb2 as wire
from meshcoord_protocol.v1.agent_pb2 import LocateRequest

T = TypeVar("T")

_ANSWER_SECONDS = 30
_RESTART_SECONDS = 120.0


class Client:
    """A connection to the leading coordinator. Keep it out of workers: gRPC is unsafe to fork.

    `address` may list several coordinators, with commas. With none, a job is looked for among
    those that you have started on this machine, and then at 127.0.0.1:29400. The other arguments
    are as the flags. Wherever a `job` is asked for, a run's id will do.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token_file: File = None,
        insecure: bool = False,
        tls_cert: File = None,
        tls_key: File = None,
        tls_ca: File = None,
    ) -> None:
        token = None if insecure else find_token(Path(token_file) if token_file else None)
        if token_file and not token and not insecure:
            raise UsageError(f"there is no token file {token_file}.")
        self._routing = Routing(address, token, Tls(tls_cert, tls_key, tls_ca))

    def jobs(self) -> list[Json]:
        """The latest run of every job: its status, less `generations`, `hosts` and `ranks`."""
        found: dict[str, JobStatus] = {}
        for rpc in (*self._routing.local(), self._routing.usual):
            try:
                listed = _replies(rpc, JobStatus, "ListJobs", wire.ListJobsRequest())
                found |= {status.run_id: status for status in listed}
            except (Unavailable, Unauthenticated):
                if rpc is self._routing.usual and not found:
                    raise
        return list(map(summarize, found.values()))

    def status(self, job: str, *, ranks: bool = True) -> Json:
        """The job's status. Without `ranks` it costs less: that and `accelerators` are empty."""
        request = wire.StatusRequest(job=_named(job), without_ranks=not ranks)
        pages = self._ask(JobStatus, "GetStatus", request)
        hosts = tuple(host for page in pages for host in page.hosts)
        return describe(replace(pages[0], hosts=hosts), ranks)

    def events(self, job: str, *, follow: bool = False) -> Iterator[Json]:
        """The job's events, oldest first. With `follow`, they keep coming until it ends."""
        request, latest = wire.EventsRequest(job=_named(job), follow=follow), -1
        rpc = self._routing.for_job(job)
        for reply in rpc.make("GetEvents", request, None if follow else _ANSWER_SECONDS):
            if reply is not None and reply.sequence > latest:
                latest = reply.sequence
                yield asdict(decode(Event, reply))

    def why(self, job: str, *, generation: int | None = None) -> Json:
        """The verdict on the job's latest failure, or on that of a generation.

        Its `cause` is None if the job has had no failure.
        """
        request = wire.StatusRequest(job=_named(job), generation=_number("generation", generation))
        return why_json(*self._ask(JobStatus, "GetVerdict", request))

    def logs(
        self,
        job: str,
        *,
        rank: int | None = None,
        generation: int | None = None,
        follow: bool = False,
    ) -> Iterator[Json]:
        """What a rank has printed, in pieces. With `follow`, they keep coming until the job ends.

        Each has `generation`, `rank`, `host` and `text`. `skipped` counts the bytes before it that
        are no longer kept, and `file` is the full log on that host, or None.
        """
        numbers = _number("rank", rank), _number("generation", generation)
        request = encode(LogRequest(_named(job), *numbers, follow=follow))
        rpc, text = self._routing.for_job(job), codecs.getincrementaldecoder("utf-8")("replace")
        for reply in self._lasting(rpc, "GetLog", request):
            chunk = (log := decode(Log, reply)).chunk
            offset = request.offset if chunk.generation == request.generation else 0
            # After a change of coordinator, the request is made again from here.
            request.job, request.generation, request.rank = log.run_id, chunk.generation, chunk.rank
            request.offset = chunk.start + len(chunk.data)
            yield {
                "generation": chunk.generation,
                "rank": chunk.rank,
                "host": log.host,
                "text": text.decode(chunk.data),
                "skipped": chunk.start - offset,
                "file": chunk.file or None,
            }

    def wait(self, job: str) -> Json:
        """Return when the job has ended: its `phase`, `exit_code`, `reason` and `cause`."""
        rpc, request = self._routing.for_job(job), wire.StatusRequest(job=_named(job))
        [outcome] = self._lasting(rpc, "Wait", request)
        return _outcome_json(job, decode(Outcome, outcome))

    def stacks(self, job: str) -> list[Json]:
        """What the workers are doing now, the rarest stack first."""
        request = wire.StatusRequest(job=_named(job))
        return list(map(stack_json, self._ask(Stack, "GetStacks", request)))

    def profile(self, job: str, *, rank: int = 0, steps: int = 3) -> bytes:
        """A Chrome trace of a torch worker's next steps, as JSON. It waits for those steps."""
        check_range("--rank", rank, 0, MAX_HOSTS * MAX_DEVICES_PER_HOST)
        check_range("--steps", steps, 1, MAX_PROFILED_STEPS)
        request = wire.ProfileRequest(job=_named(job), rank=rank, steps=steps)
        pieces = self._ask(Log, "GetProfile", request, None)
        return gzip.decompress(b"".join(piece.chunk.data for piece in pieces))

    def stop(self, job: str, *, now: bool = False) -> Json:
        """End the job, and return when it has ended. With `now`, workers are killed at once."""
        [outcome] = self._ask(Outcome, "Stop", wire.StopRequest(job=_named(job), now=now), None)
        return _outcome_json(job, outcome)

    def restart(
        self,
        job: str,
        *,
        mode: str | None = None,
        mesh: str | None = None,
        discard_snapshots: bool = False,
        now: bool = False,
    ) -> Json:
        """Ask for the next generation, perhaps in another layout. It spends no restart.

        With `now`, workers are killed at once.
        """
        layout = Layout.parse(mode, mesh)
        request = encode(RestartRequest(_named(job), layout, discard_snapshots, now))
        return summarize(*self._ask(JobStatus, "Restart", request, repeatable=False))

    def drain(self, job: str, host: str) -> Json:
        """Take a host out of the job, and return when its workers have gone."""
        check_name("the host id", host)
        request = wire.DrainRequest(job=_named(job), host=host)
        return summarize(*self._ask(JobStatus, "Drain", request, None))

    def close(self) -> None:
        """Close the connection, as leaving a `with` block does."""
        self._routing.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(
        self,
        kind: type[T],
        method: str,
        request: Any,
        timeout: float | None = _ANSWER_SECONDS,
        repeatable: bool = True,
    ) -> list[T]:
        rpc = self._routing.for_job(request.job)
        return _replies(rpc, kind, method, request, timeout, repeatable)

    def _lasting(self, rpc: LeaderRpc, method: str, request: object) -> Iterator[Any]:
        """The replies of a call that may last for days, and so outlives a coordinator's restart."""
        give_up_at = 0.0
        while True:
            try:
                list(rpc.make("Locate", LocateRequest(), _ANSWER_SECONDS))
                give_up_at = math.inf
                yield from filter(None, rpc.make(method, request, None))
                return
            except Unreachable:
                give_up_at = min(give_up_at, time.monotonic() + _RESTART_SECONDS)
                # One that was started for the job has no store, and no other follows it.
                if time.monotonic() >= give_up_at or rpc is not self._routing.usual:
                    raise
            time.sleep(0.5)


def _replies(
    rpc: LeaderRpc,
    kind: type[T],
    method: str,
    request: object,
    timeout: float | None = _ANSWER_SECONDS,
    repeatable: bool = True,
) -> list[T]:
    replies: list[T] = []
    for reply in rpc.make(method, request, timeout, repeatable):
        if reply is None:
            replies.clear()
        else:
            replies.append(decode(kind, reply))
    return replies


def _outcome_json(job: str, outcome: Outcome) -> Json:
    return {
        "job": job,
        "phase": outcome.phase.value,
        "exit_code": outcome.exit_code,
        "reason": outcome.message,
        "cause": outcome.verdict and cause_json(outcome.verdict),
    }


def _number(what: str, number: int | None) -> int | None:
    check_range(f"the {what}", number or 0, 0, MAX_GENERATION)
    return number


def _named(job: str) -> str:
    check_name("the job name", job)
    return job
