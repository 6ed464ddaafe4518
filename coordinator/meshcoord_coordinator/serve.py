"""The process behind `coordinator serve`."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import replace

from meshcoord_common.event_command import EventCommand
from meshcoord_common.rpc.routes import routes_to
from meshcoord_coordinator.rpc.server import Settings, serving
from meshcoord_coordinator.stores.etcd.url import EtcdUrl
from meshcoord_coordinator.stores.interface import Store
from meshcoord_protocol.address import Address, is_loopback

log = logging.getLogger(__name__)


async def serve_until_signalled(
    settings: Settings,
    open_store: Callable[[], Store],
    http: Address | None,
    on_event: str | None = None,
) -> None:
    """Serve until signalled. Jobs go on without us, and a later coordinator picks them up."""
    if http:
        from meshcoord_coordinator import web
        from meshcoord_coordinator.web.metrics import Metrics

        settings = replace(settings, hooks=(metrics := Metrics()))
    tune_for_many_hosts()

    signalled = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, signalled.set)
    async with contextlib.AsyncExitStack() as stack:
        if on_event:
            command = EventCommand(on_event, lambda message: log.warning("%s", message))
            stack.push_async_callback(command.close)
            settings = replace(settings, on_event=command.run)
        coordinator = await stack.enter_async_context(serving(settings, open_store))
        if http:
            app = web.application(coordinator.leadership, metrics, settings.token)
            url = await stack.enter_async_context(web.serving(app, http, settings.tls))
            log.info("to see the jobs, open %s", web.sign_in_link(url, settings.token))
        log.info("listening on %s, with store %s", coordinator.address, coordinator.store)
        if settings.token is None and not settings.tls.ca:
            log.warning("--insecure: anyone who can reach this port controls every job")
        coordinator.task.add_done_callback(lambda _: signalled.set())
        await signalled.wait()
        if coordinator.task.done():
            coordinator.task.result()


def tune_for_many_hosts() -> None:
    """Call this before gRPC starts its threads."""
    gc.freeze()
    gc.callbacks.append(_pace_collections)
    # Each message passes through three threads. Under this policy one that is woken waits its turn,
    # and then finds several to do. Our share of the CPU stays the same.
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _pace_collections(phase: str, _: object) -> None:
    """Collect again once the heap has grown by a share of its size, and not by a fixed count.

    Every object that a restart makes for each host would otherwise be searched several times.
    """
    if phase == "stop":
        gc.set_threshold(max(50_000, sys.getallocatedblocks() // 4), 1, 1)


def advertised(listening: Address, given: Address | None, store: str | None) -> Address:
    """Our address for callers. If we listen everywhere, it is the IP from which we reach etcd."""
    if given:
        return Address(given.host, given.port or listening.port)
    if listening.host not in ("0.0.0.0", "::") or not (store or "").startswith("etcd://"):
        return listening
    routes = (
        route for endpoint in EtcdUrl.endpoints_of(store or "") for route in routes_to(endpoint)
    )
    outside = [ours for ours, _ in routes if not is_loopback(ours)]
    return Address(outside[0] if outside else socket.gethostname(), listening.port)
