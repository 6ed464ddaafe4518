"""The read-only web port of `coordinator serve --http`."""

from __future__ import annotations

import contextlib
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace

from aiohttp import web

from meshcoord.job_json import describe, summarize
from meshcoord_coordinator.auth import has_token
from meshcoord_coordinator.core.view import host_views
from meshcoord_coordinator.leadership import Leadership
from meshcoord_coordinator.throttle import Throttle
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Error, NotFound, UsageError
from meshcoord_protocol.tls import Tls
from meshcoord_protocol.transport import NotLeader

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_OPEN_TO_ALL = ("/healthz", "/readyz")


def application(leadership: Leadership, token: str | None) -> web.Application:
    throttle = Throttle()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        """A middleware can't be forgotten on a new route."""
        if request.path in _OPEN_TO_ALL:
            return await handler(request)
        if token and not has_token(request.headers.get("Authorization", ""), token):
            return _error(401, "this needs the header `Authorization: Bearer TOKEN`.")
        await throttle.turn_of(peer := request.remote or "")
        try:
            with throttle.charging(peer):
                return await handler(request)
        except NotLeader as error:
            return _error(503, f"this coordinator {error}")
        except Error as error:
            return _error(404 if isinstance(error, NotFound) else 400, str(error))

    async def health(request: web.Request) -> web.Response:
        is_well = leadership.is_ready or request.path == "/healthz"
        return web.json_response({"leading": leadership.is_ready}, status=200 if is_well else 503)

    async def jobs(_: web.Request) -> web.Response:
        runs = leadership.current().registry.latest_runs()
        return web.json_response({"jobs": [summarize(leadership.summary(run.job)) for run in runs]})

    async def status(request: web.Request) -> web.Response:
        job = leadership.current().registry.find(request.match_info["job"]).job
        whole = replace(leadership.summary(job), hosts=tuple(host_views(job)))
        return web.json_response(describe(whole))

    app = web.Application(middlewares=[guard])
    app.add_routes(
        [
            *(web.get(path, health) for path in _OPEN_TO_ALL),
            web.get("/api/jobs", jobs),
            web.get("/api/jobs/{job}", status),
        ]
    )
    return app


@contextlib.asynccontextmanager
async def serving_web(app: web.Application, listen: Address, tls: Tls) -> AsyncIterator[str]:
    """Gives its URL."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        context = tls.context(ssl.PROTOCOL_TLS_SERVER) if tls else None
        try:
            await web.TCPSite(runner, listen.host, listen.port, ssl_context=context).start()
        except OSError as error:
            why = str(error.strerror).rpartition(": ")[2]
            raise UsageError(
                f"can't listen on {listen}: {why}.\nChoose another with --http."
            ) from None
        yield f"http{'s' if tls else ''}://{Address(listen.host, runner.addresses[0][1])}"
    finally:
        await runner.cleanup()


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
