"""What the operator commands use. Its answers are the JSON that they print."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import grpc

from meshcoord_protocol import transport
from meshcoord_protocol.address import DEFAULT_ADDRESS, Address
from meshcoord_protocol.codec import decode, encode
from meshcoord_protocol.credentials import find_token
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import (
    Failure,
    Layout,
    Mode,
    Outcome,
    Report,
    devices_of_worker,
    ranks_of_host,
)
from meshcoord_protocol.limits import HOST_TIMEOUT, check_name
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.operator import Event, HostView, JobStatus, RestartRequest
from meshcoord_protocol.v1 import operator_pb2 as wire
from meshcoord_protocol.v1.operator_pb2_grpc import OperatorServiceStub

Json = dict[str, Any]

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
            return [_summary(decode(JobStatus, reply)) for reply in replies]

    def status(self, job: str) -> Json:
        with self._calling(job):
            request = wire.StatusRequest(job=job)
            replies = self._stub.GetStatus(request, _ANSWER_SECONDS, self._metadata)
            pages = [decode(JobStatus, reply) for reply in replies]
        hosts = [host for page in pages for host in page.hosts]
        # Workers know best: init(mesh=) may have replaced the default.
        reports = (worker.report for host in hosts for worker in host.workers if worker.report)
        mesh = next((report.mesh for report in reports), pages[0].mesh)
        return {
            **_summary(replace(pages[0], mesh=mesh)),
            "hosts": [_host(host) for host in hosts],
            "ranks": [rank for host in hosts for rank in _ranks(host, mesh, pages[0].mode)],
        }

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
            return _summary(
                decode(JobStatus, self._stub.Restart(request, _ANSWER_SECONDS, self._metadata))
            )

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


def _summary(status: JobStatus) -> Json:
    return {
        "job": status.job,
        "run_id": status.run_id,
        "phase": status.phase.value,
        "reason": status.reason,
        "generation": status.generation,
        "restarts": status.restarts,
        "max_restarts": status.spec.max_restarts,
        "runtime": status.spec.runtime.value,
        "device": status.spec.device.value,
        "mode": status.mode.value,
        "mesh": {axis.name: axis.size for axis in status.mesh.axes},
        "digest": status.digest or None,
        "cause": status.cause and _cause(status.cause),
    }


def _cause(cause: Failure) -> Json:
    return {
        "generation": cause.generation,
        "kind": cause.kind.value,
        "rank": cause.rank,
        "host": cause.host,
        "detail": cause.detail,
        "message": str(cause),
    }


def _ranks(host: HostView, mesh: Mesh, mode: Mode) -> Iterator[Json]:
    if host.first_device is None:
        return
    workers = {worker.local_rank: worker for worker in host.workers}
    indices = [each.index for each in host.accelerators] or range(host.devices)
    for local_rank, rank in enumerate(
        ranks_of_host(mode, host.host_rank, host.first_device, host.devices)
    ):
        worker = workers.get(local_rank)
        report = worker.report if worker else None
        owned = devices_of_worker(mode, local_rank, host.devices)
        positions = report.positions if report else [host.first_device + each for each in owned]
        yield {
            "rank": rank,
            "host": host.id,
            "local_rank": local_rank,
            "pid": worker and worker.pid,
            "devices": [
                {"index": indices[device], "coords": mesh.coords(position)}
                for device, position in zip(owned, positions, strict=False)
            ],
            "report": report and _report(report),
        }


def _host(host: HostView) -> Json:
    return {
        "id": host.id,
        "state": host.state.value,
        "topology": host.topology,
        "devices": host.devices,
        "accelerators": [asdict(accelerator) for accelerator in host.accelerators],
    }


def _report(report: Report) -> Json:
    return {
        "runtime": report.runtime.value,
        "backend": report.backend,
        "seconds": report.seconds,
        "groups": [asdict(group) for group in report.groups],
    }
