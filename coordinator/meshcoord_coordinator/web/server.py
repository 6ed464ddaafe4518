"""The routes, and the port on which they are served."""

from __future__ import annotations

import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from aiohttp import web

from meshcoord_common.reports.status_json import describe, summarize
from meshcoord_common.rpc.tls import Tls
from meshcoord_common.rpc.transport import NotLeader
from meshcoord_coordinator.jobs.leadership import Leadership
from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_coordinator.rpc.throttle import Throttle
from meshcoord_coordinator.web import access, page_data
from meshcoord_coordinator.web.metrics import Metrics
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Error, NotFound, UsageError

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_HEALTH = ("/healthz", "/readyz")
# They show a script's source and output, and they wait for agents.
_FROM_WORKERS = ("/_page/stack", "/_page/log", "/_page/profile")
_FILES = Path(__file__).with_name("static")
_HEADERS = {
    # Even if some text did become markup, it could run nothing and reach nowhere.
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_HOW_TO_SIGN_IN = (
    "open the link that `coordinator serve` printed when it started, "
    "or send the header `Authorization: Bearer TOKEN`."
)


def application(leadership: Leadership, metrics: Metrics, token: str | None) -> web.Application:
    throttle = Throttle()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check every request's access. As a middleware, it can't be forgotten on a new route."""
        if request.path in _HEALTH:
            return await handler(request)
        is_open = request.path == "/metrics" or request.match_info.route.resource is static
        if token and not is_open:
            if (signed_in := access.sign_in(request, token)) is not None:
                return signed_in
            if not access.may_look(request, token):
                if request.path == "/":
                    return _html("sign-in.html", 401)
                return _error(401, _HOW_TO_SIGN_IN)
            if request.path in _FROM_WORKERS and not access.holds_token(request, token):
                is_wrong = "Authorization" in request.headers
                return _error(403, "the token is wrong." if is_wrong else "this needs the token.")
        await throttle.turn_of(peer := request.remote or "")
        try:
            if request.path in _FROM_WORKERS:
                return await handler(request)
            with throttle.charging(peer):
                return await handler(request)
        except NotLeader as error:
            return _error(503, f"this coordinator {error}")
        except Error as error:
            return _error(404 if isinstance(error, NotFound) else 400, str(error))

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    def find(name: str) -> JobRunner:
        return leadership.current().registry.find(name)

    async def health(request: web.Request) -> web.Response:
        is_well = leadership.is_ready or request.path == "/healthz"
        return web.json_response({"leading": leadership.is_ready}, status=200 if is_well else 503)

    async def figures(_: web.Request) -> web.Response:
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=metrics.exposition(leadership), headers=kind)

    def listing(runs: list[JobRunner]) -> web.Response:
        return web.json_response({"jobs": [summarize(leadership.summary(run)) for run in runs]})

    async def jobs(_: web.Request) -> web.Response:
        return listing(leadership.current().registry.latest_runs())

    async def replaced(_: web.Request) -> web.Response:
        return listing(leadership.current().registry.replaced_runs())

    async def status(request: web.Request) -> web.Response:
        run = find(request.match_info["job"])
        return web.json_response(describe(leadership.status(run, with_ranks=True)))

    async def page(_: web.Request) -> web.Response:
        return _html("index.html", 200 if leadership.term else 503)

    async def overview(request: web.Request) -> web.Response:
        run = find(request.query.get("job", ""))
        return web.json_response(page_data.overview(run, leadership.status(run, False)))

    async def rank(request: web.Request) -> web.Response:
        run = find(request.query.get("job", ""))
        return web.json_response(page_data.rank(run.job, leadership.summary(run), request.query))

    async def stack(request: web.Request) -> web.Response:
        run = find(request.query.get("job", ""))
        return web.json_response(await page_data.stack(run, request.query))

    async def log(request: web.Request) -> web.Response:
        run = find(request.query.get("job", ""))
        return web.json_response(await page_data.log(run, request.query))

    async def profile(request: web.Request) -> web.Response:
        trace = await page_data.profile(find(request.query.get("job", "")), request.query)
        return web.Response(body=trace, content_type="application/gzip")

    app = web.Application(middlewares=[guard])
    app.on_response_prepare.append(add_headers)
    app.add_routes(
        [
            *(web.get(path, health) for path in _HEALTH),
            web.get("/metrics", figures),
            web.get("/api/jobs", jobs),
            web.get("/api/jobs/{job}", status),
            web.get("/", page),
            # These are the page's own, and change with it.
            web.get("/_page/replaced", replaced),
            web.get("/_page/overview", overview),
            web.get("/_page/rank", rank),
            web.get("/_page/stack", stack),
            web.get("/_page/log", log),
            web.post("/_page/profile", profile),
        ]
    )
    # The page's code holds nothing of any job, and the sign-in form needs it.
    static = app.router.add_static("/_page/static", _FILES)
    return app


@contextlib.asynccontextmanager
async def serving(app: web.Application, listen: Address, tls: Tls) -> AsyncIterator[str]:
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
        host = socket.gethostname() if listen.host in ("0.0.0.0", "::") else listen.host
        yield f"http{'s' if tls else ''}://{Address(host, runner.addresses[0][1])}"
    finally:
        await runner.cleanup()


def _html(name: str, status: int) -> web.Response:
    text = (_FILES / name).read_text(encoding="utf-8")
    return web.Response(text=text, status=status, content_type="text/html")


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
