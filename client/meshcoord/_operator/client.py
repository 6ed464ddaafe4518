"""What the operator commands use. Its answers are the JSON that they print."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

from meshcoord._operator.leader_rpc import LeaderRpc
from meshcoord_common.reports.status_json import Json, describe, summarize
from meshcoord_common.reports.verdict_json import cause_json, stack_json, why_json
from meshcoord_common.rpc.credentials import find_token
from meshcoord_common.rpc.tls import File, Tls
from meshcoord_protocol.address import DEFAULT_ADDRESS, parse_addresses
from meshcoord_protocol.codec import decode, encode
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import Stack
from meshcoord_protocol.job import (
    Layout,
    Outcome,
)
from meshcoord_protocol.limits import check_name
from meshcoord_protocol.operator import Event, JobStatus, RestartRequest
from meshcoord_protocol.v1 import operator_pb2 as wire

T = TypeVar("T")

_ANSWER_SECONDS = 30


class Client:
    """A connection to the leading coordinator. Keep it out of workers: gRPC is unsafe to fork.

    `address` may list several coordinators, with commas. The other arguments are as the flags.
    """

    def __init__(
        self,
        address: str = str(DEFAULT_ADDRESS),
        *,
        token_file: File = None,
        insecure: bool = False,
        tls_cert: File = None,
        tls_key: File = None,
        tls_ca: File = None,
    ) -> None:
        addresses = parse_addresses(address)
        token = None if insecure else find_token(Path(token_file) if token_file else None)
        if token_file and not token and not insecure:
            raise UsageError(f"there is no token file {token_file}.")
        self._rpc = LeaderRpc(addresses, token, Tls(tls_cert, tls_key, tls_ca))

    def jobs(self) -> list[Json]:
        """The latest run of every job: its status, less `generations`, `hosts` and `ranks`."""
        return list(map(summarize, self._ask(JobStatus, "ListJobs", wire.ListJobsRequest())))

    def status(self, job: str, *, ranks: bool = True) -> Json:
        """The job's status. Without `ranks` it costs less: that and `accelerators` are empty."""
        request = wire.StatusRequest(job=_named(job), without_ranks=not ranks)
        pages = self._ask(JobStatus, "GetStatus", request)
        hosts = tuple(host for page in pages for host in page.hosts)
        return describe(replace(pages[0], hosts=hosts), ranks)

    def events(self, job: str, *, follow: bool = False) -> Iterator[Json]:
        """The job's events, oldest first. With `follow`, they keep coming until it ends."""
        request, latest = wire.EventsRequest(job=_named(job), follow=follow), -1
        for reply in self._rpc.make("GetEvents", request, None if follow else _ANSWER_SECONDS):
            if reply is not None and reply.sequence > latest:
                latest = reply.sequence
                yield asdict(decode(Event, reply))

    def why(self, job: str) -> Json:
        """The verdict on the job's latest failure. Its `cause` is None if there has been none."""
        return why_json(*self._ask(JobStatus, "GetVerdict", wire.StatusRequest(job=_named(job))))

    def stacks(self, job: str) -> list[Json]:
        """What the workers are doing now, the rarest stack first."""
        request = wire.StatusRequest(job=_named(job))
        return list(map(stack_json, self._ask(Stack, "GetStacks", request)))

    def stop(self, job: str, *, now: bool = False) -> Json:
        """End the job, and return when it has ended. With `now`, workers are killed at once."""
        [outcome] = self._ask(Outcome, "Stop", wire.StopRequest(job=_named(job), now=now), None)
        cause = outcome.verdict and cause_json(outcome.verdict)
        return {"job": job, "phase": outcome.phase.value, "reason": outcome.message, "cause": cause}

    def restart(
        self,
        job: str,
        *,
        mode: str | None = None,
        mesh: str | None = None,
        discard_snapshots: bool = False,
    ) -> Json:
        """Ask for the next generation, perhaps in another layout. It spends no restart."""
        request = encode(RestartRequest(_named(job), Layout.parse(mode, mesh), discard_snapshots))
        return summarize(*self._ask(JobStatus, "Restart", request, repeatable=False))

    def drain(self, job: str, host: str) -> Json:
        """Take a host out of the job, and return when its workers have gone."""
        check_name("the host id", host)
        request = wire.DrainRequest(job=_named(job), host=host)
        return summarize(*self._ask(JobStatus, "Drain", request, None))

    def close(self) -> None:
        """Close the connection, as leaving a `with` block does."""
        self._rpc.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(
        self,
        kind: type[T],
        method: str,
        request: object,
        timeout: float | None = _ANSWER_SECONDS,
        repeatable: bool = True,
    ) -> list[T]:
        replies: list[T] = []
        for reply in self._rpc.make(method, request, timeout, repeatable):
            if reply is None:
                replies.clear()
            else:
                replies.append(decode(kind, reply))
        return replies


def _named(job: str) -> str:
    check_name("the job name", job)
    return job
