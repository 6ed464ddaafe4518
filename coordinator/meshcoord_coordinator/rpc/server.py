"""A running coordinator: `coordinator serve` is one, and an agent can embed one."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import resource
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from meshcoord_common.background import BackgroundTasks, log_crash
from meshcoord_common.rpc.tls import PLAIN, Tls
from meshcoord_common.rpc.transport import COMMON_OPTIONS, keepalive_options
from meshcoord_coordinator.jobs.announcer import OnEvent
from meshcoord_coordinator.jobs.leadership import Leadership
from meshcoord_coordinator.jobs.metrics_hooks import MetricsHooks
from meshcoord_coordinator.rpc.agent_service import AgentService
from meshcoord_coordinator.rpc.auth import TokenInterceptor
from meshcoord_coordinator.rpc.disconnect_probe import DisconnectProbe
from meshcoord_coordinator.rpc.operator_service import OperatorService
from meshcoord_coordinator.rpc.shared_port import SharedPort
from meshcoord_coordinator.rpc.throttle import Throttle
from meshcoord_coordinator.stores import schema
from meshcoord_coordinator.stores.interface import Store
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.limits import HOST_TIMEOUT, MAX_HOSTS
from meshcoord_protocol.v1 import operator_pb2_grpc

_SERVICES = ("meshcoord.v1.AgentService", "meshcoord.v1.OperatorService")
_READINESS = "readiness"
_ANY_LOCAL = Address("127.0.0.1", 0)

OPTIONS = (
    *COMMON_OPTIONS,
    # Otherwise two coordinators silently share a port, and each gets some of the agents.
    ("grpc.so_reuseport", 0),
    # The defaults drop part of a burst of joins.
    ("grpc.server.max_pending_requests", 4 * MAX_HOSTS),
    ("grpc.server.max_pending_requests_hard_limit", 4 * MAX_HOSTS),
    # An agent needs one stream, and an operator a few.
    ("grpc.max_concurrent_streams", 64),
    # Agents ping us too, to notice a coordinator that has frozen.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
)


class CantListen(UsageError):
    pass


@dataclass(frozen=True)
class Settings:
    listen: Address
    # With none, anyone is let in.
    token: str | None
    tls: Tls = PLAIN
    host_timeout: float = HOST_TIMEOUT
    # Where a follower should send callers, given the address that we listen on.
    advertise: Callable[[Address], Address] = lambda listening: listening
    embedded: bool = False
    # The port leads to a TCPStore too.
    shares_port: bool = False
    hooks: MetricsHooks = field(default_factory=MetricsHooks)
    on_event: OnEvent | None = None


@dataclass(frozen=True)
class Coordinator:
    address: Address
    store: Store
    leadership: Leadership
    # It ends only by raising.
    task: asyncio.Task[NoReturn]
    shared_port: SharedPort | None
    operators: OperatorService


@contextlib.asynccontextmanager
async def serving(
    settings: Settings, open_store: Callable[[], Store]
) -> AsyncIterator[Coordinator]:
    """Serve for as long as the context lasts."""
    # Every host is a connection, and the usual soft limit is 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    ping_timeout = settings.host_timeout / 4
    token_check = TokenInterceptor(settings.token)
    server = grpc.aio.server(
        interceptors=[token_check],
        options=OPTIONS + keepalive_options(2 * ping_timeout),
    )
    settings.tls.check_can_serve()
    async with contextlib.AsyncExitStack() as stack:
        # The port comes first: a second `serve` should hear about that, not about the store's lock.
        shared_port = None
        with _explaining(settings.listen):
            if settings.shares_port:
                shared_port = SharedPort(stack.enter_context(_listen(settings.listen)))
            inner = _bind(server, _ANY_LOCAL if shared_port else settings.listen, settings.tls)
        address = replace(settings.listen, port=shared_port.number) if shared_port else inner

        store = open_store()
        stack.push_async_callback(store.close)
        # A follower should learn now, not on the day that it is needed, that it could never lead.
        with contextlib.suppress(Unavailable):
            await schema.read(store)

        leadership = Leadership(
            store, settings.host_timeout, settings.token, settings.hooks, settings.on_event
        )
        throttle = Throttle()
        disconnect_probe = DisconnectProbe(address.port, shared_port.callers if shared_port else {})
        agents = AgentService(
            leadership, throttle, disconnect_probe, ping_timeout, settings.embedded
        )
        agents.add_to(server)
        token_check.on_refusal = agents.on_bad_token
        operators = OperatorService(leadership, throttle)
        operator_pb2_grpc.add_OperatorServiceServicer_to_server(operators, server)
        background = BackgroundTasks(log_crash)
        background.start(_report_health(_add_extras(server), leadership))
        stack.callback(background.cancel)

        task = asyncio.create_task(leadership.run(settings.advertise(address)))
        task.add_done_callback(lambda _: leadership.state.changed())
        stack.push_async_callback(server.stop, grace=None)
        stack.push_async_callback(_step_down, leadership, task)
        await leadership.state.until(lambda: leadership.is_settled or task.done())
        if task.done():
            task.result()
        leadership.check_same_token()
        await server.start()
        if shared_port:
            await stack.enter_async_context(shared_port.relaying(inner))
        yield Coordinator(address, store, leadership, task, shared_port, operators)


async def _step_down(leadership: Leadership, task: asyncio.Task[NoReturn]) -> None:
    """Give up the lead before the streams are closed, so that no host is blamed for that."""
    if leadership.term:
        await leadership.term.commits.caught_up(timeout=2)
    task.cancel()
    await asyncio.wait([task])


def _add_extras(server: grpc.aio.Server) -> health.aio.HealthServicer:
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return checks


async def _report_health(checks: health.aio.HealthServicer, leadership: Leadership) -> None:
    """The server as a whole is always serving. Our two services are, only on a sure leader.

    Readiness stays once the store has been reached: through an outage of that, agents need us.
    """
    status = health_pb2.HealthCheckResponse
    reported = None

    def current() -> dict[str, bool]:
        ours = dict.fromkeys(_SERVICES, leadership.is_ready)
        return ours | {_READINESS: leadership.has_reached_store}

    def has_changed() -> bool:
        return current() != reported

    while await leadership.state.until(has_changed):
        reported = current()
        for service, is_serving in reported.items():
            await checks.set(service, status.SERVING if is_serving else status.NOT_SERVING)


def _listen(where: Address) -> socket.socket:
    """As with gRPC, 0.0.0.0 stands for IPv6's addresses too."""
    if where.host == "0.0.0.0" and socket.has_dualstack_ipv6():
        return socket.create_server(("", where.port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((where.host, where.port))


def _bind(server: grpc.aio.Server, listen: Address, tls: Tls) -> Address:
    # gRPC doesn't say why it couldn't bind, and settles for part of a name's addresses.
    for family, *_, where in socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_STREAM):
        try:
            socket.create_server(where, family=family).close()
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                raise
    if not tls:
        return Address(listen.host, server.add_insecure_port(str(listen)))
    key, cert, ca = map(tls.pem, ("key", "cert", "ca"))
    assert key
    assert cert
    credentials = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=bool(ca))
    return Address(listen.host, server.add_secure_port(str(listen), credentials))


@contextlib.contextmanager
def _explaining(listen: Address) -> Iterator[None]:
    """Turn a failure to listen into CantListen."""
    try:
        yield
        return
    except OSError as error:
        in_use = error.errno == errno.EADDRINUSE
        why = "the port is in use" if in_use else str(error.strerror).partition(" (")[0]
    except RuntimeError:
        why = "that is not an address of this machine, or the port has just been taken"
    raise CantListen(
        f"can't listen on {listen}: {why}.\n"
        "Choose another: with --listen for `coordinator serve`, or --master-port for `meshrun`."
    )
