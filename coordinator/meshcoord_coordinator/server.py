"""A running coordinator: `coordinator serve` is one, and an agent can embed one."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from meshcoord_coordinator.auth import TokenInterceptor
from meshcoord_coordinator.hangups import Hangups
from meshcoord_coordinator.journal import Journal
from meshcoord_coordinator.registry import Registry
from meshcoord_coordinator.services import AgentService, OperatorService
from meshcoord_coordinator.stores.interface import Store
from meshcoord_coordinator.stores.schema import begin_term
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import HOST_TIMEOUT, MAX_HOSTS, MAX_MESSAGE_BYTES
from meshcoord_protocol.transport import keepalive_options
from meshcoord_protocol.v1 import agent_pb2_grpc, operator_pb2_grpc

_SERVICES = ("meshcoord.v1.AgentService", "meshcoord.v1.OperatorService")

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Otherwise two coordinators silently share a port, and each gets some of the agents.
    ("grpc.so_reuseport", 0),
    # The defaults drop part of a burst of joins.
    ("grpc.server.max_pending_requests", 4 * MAX_HOSTS),
    ("grpc.server.max_pending_requests_hard_limit", 4 * MAX_HOSTS),
    # Agents ping us too, to notice a coordinator that has frozen.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
)


@dataclass(frozen=True)
class Coordinator:
    address: Address
    store: Store
    term: int
    registry: Registry


@contextlib.asynccontextmanager
async def serving(
    listen: Address,
    open_store: Callable[[], Store],
    token: str | None,
    host_timeout: float = HOST_TIMEOUT,
    embedded: bool = False,
) -> AsyncIterator[Coordinator]:
    """Serve for as long as the context lasts. With no token, anyone is let in."""
    server = grpc.aio.server(
        interceptors=[TokenInterceptor(token)] if token else [],
        options=_OPTIONS + keepalive_options(host_timeout / 2),
    )
    # The port comes first: a second `serve` should hear about that, not about the store's lock.
    address = _bind(server, listen)
    async with contextlib.AsyncExitStack() as stack:
        store = open_store()
        stack.push_async_callback(store.close)
        term, stored = await begin_term(store)

        journal = Journal(store)
        stack.callback(asyncio.create_task(journal.run()).cancel)
        stack.push_async_callback(journal.caught_up, timeout=2)
        registry = Registry(journal, stored, host_timeout)

        agents = AgentService(registry, term, embedded, Hangups(address.port), host_timeout / 4)
        agent_pb2_grpc.add_AgentServiceServicer_to_server(agents, server)
        operator_pb2_grpc.add_OperatorServiceServicer_to_server(
            OperatorService(registry, journal), server
        )
        await _add_health_and_reflection(server)
        await server.start()
        stack.push_async_callback(server.stop, grace=None)
        stack.callback(agents.close)
        yield Coordinator(address, store, term, registry)


async def _add_health_and_reflection(server: grpc.aio.Server) -> None:
    checks = health.aio.HealthServicer()
    for service in _SERVICES:
        await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)


def _bind(server: grpc.aio.Server, listen: Address) -> Address:
    try:
        # gRPC doesn't say why it couldn't bind, and settles for part of a name's addresses.
        for family, *_, where in socket.getaddrinfo(
            listen.host, listen.port, type=socket.SOCK_STREAM
        ):
            try:
                socket.create_server(where, family=family).close()
            except OSError as error:
                if error.errno in (errno.EADDRINUSE, errno.EACCES):
                    raise
        return Address(listen.host, server.add_insecure_port(str(listen)))
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        why = "the port is in use" if in_use else str(error.strerror).partition(" (")[0]
    except RuntimeError:
        why = "that is not an address of this machine"
    raise UsageError(
        f"can't listen on {listen}: {why}.\n"
        "Choose another: with --listen for `coordinator serve`, or MASTER_PORT for `meshrun`."
    )
