"""What the operator commands use. Its answers are the JSON that they print."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import grpc

from meshcoord.job_json import Json, describe, summarize
from meshcoord.verdict_json import stack_json, why_json
from meshcoord_protocol import transport
from meshcoord_protocol.address import DEFAULT_ADDRESS, Address
from meshcoord_protocol.codec import decode, encode
from meshcoord_protocol.credentials import find_token
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import Stack
from meshcoord_protocol.job import (
    Layout,
    Outcome,
)
from meshcoord_protocol.limits import HOST_TIMEOUT, check_name
from meshcoord_protocol.operator import Event, JobStatus, RestartRequest
from meshcoord_protocol.v1 import operator_pb2 as wire
from meshcoord_protocol.v1.operator_pb2_grpc import OperatorServiceStub

_ANSWER_SECONDS = 30


class Client:
    """A connection to a coordinator. Keep it out of workers, as gRPC is unsafe to fork."""

    def __init__(
        self,
        address: str = str(DEFAULT_ADDRESS),
        *,
        token_file: str | os.PathLike[str] | None = None,
        insecure: bool = False,
    ) -> None:
        self._address = Address.parse(address)
        token = None if insecure else find_token(Path(token_file) if token_file else None)
        if token_file and not token and not insecure:
            raise UsageError(f"there is no token file {token_file}.")
        self._metadata = transport.metadata(token)
        options = transport.CHANNEL_OPTIONS + transport.keepalive_options(HOST_TIMEOUT)
        self._channel = grpc.insecure_channel(f"dns:///{self._address}", options)
        self._stub = OperatorServiceStub(self._channel)

    def jobs(self) -> list[Json]:
        """The latest run of every job: its status, less `hosts` and `ranks`."""
        with self._calling():
            replies = self._stub.ListJobs(wire.ListJobsRequest(), _ANSWER_SECONDS, self._metadata)
            return [summarize(decode(JobStatus, reply)) for reply in replies]

    def status(self, job: str) -> Json:
        with self._calling(job):
            request = wire.StatusRequest(job=job)
            replies = self._stub.GetStatus(request, _ANSWER_SECONDS, self._metadata)
            pages = [decode(JobStatus, reply) for reply in replies]
        return describe(replace(pages[0], hosts=tuple(h for page in pages for h in page.hosts)))

    def events(self, job: str, *, follow: bool = False) -> Iterator[Json]:
        """The job's events, oldest first. With `follow`, they keep coming until it ends."""
        with self._calling(job):
            request = wire.EventsRequest(job=job, follow=follow)
            timeout = None if follow else _ANSWER_SECONDS
            for reply in self._stub.GetEvents(request, timeout, self._metadata):
                yield asdict(decode(Event, reply))

    def stop(self, job: str, *, now: bool = False) -> Json:
        """End the job, and return when it has ended. With `now`, workers are killed at once."""
        with self._calling(job):
            reply = self._stub.Stop(wire.StopRequest(job=job, now=now), None, self._metadata)
        outcome = decode(Outcome, reply)
        return {"job": job, "phase": outcome.phase.value, "reason": outcome.message}

    def restart(self, job: str, *, mode: str | None = None, mesh: str | None = None) -> Json:
        """Ask for the next generation, perhaps in another layout. It spends no restart."""
        with self._calling(job):
            request = encode(RestartRequest(job, Layout.parse(mode, mesh)))
            return summarize(
                decode(JobStatus, self._stub.Restart(request, _ANSWER_SECONDS, self._metadata))
            )

    def drain(self, job: str, host: str) -> Json:
        """Take a host out of the job, and return when its workers have gone."""
        with self._calling(job):
            check_name("the host id", host)
            reply = self._stub.Drain(wire.DrainRequest(job=job, host=host), None, self._metadata)
        return summarize(decode(JobStatus, reply))

    def why(self, job: str) -> Json:
        """The verdict on the job's latest failure. Its `cause` is None if there has been none."""
        with self._calling(job):
            request = wire.StatusRequest(job=job)
            reply = self._stub.GetVerdict(request, _ANSWER_SECONDS, self._metadata)
        return why_json(decode(JobStatus, reply))

    def stacks(self, job: str) -> list[Json]:
        """What the workers are doing now, the rarest stack first."""
        with self._calling(job):
            request = wire.StatusRequest(job=job)
            replies = self._stub.GetStacks(request, _ANSWER_SECONDS, self._metadata)
            return [stack_json(decode(Stack, reply)) for reply in replies]

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _calling(self, job: str | None = None) -> Iterator[None]:
        if job is not None:
            check_name("the job name", job)
        try:
            yield
        except grpc.RpcError as error:
            raise transport.error_for(error.code(), error.details(), self._address) from None
