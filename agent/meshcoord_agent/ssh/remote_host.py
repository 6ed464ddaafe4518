"""The launcher's counterpart on one host. It starts the agent, and passes on what that writes."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from meshcoord_agent.config.coordinator_address import torchruns_backend
from meshcoord_agent.config.flags import Flags, Launcher
from meshcoord_agent.config.options import command_of
from meshcoord_agent.config.rdzv_conf import read_rdzv_conf
from meshcoord_agent.ssh import coordinator_route
from meshcoord_agent.ssh.spool import GIVE_UP_SECONDS, HEARTBEAT_SECONDS, MARK, News, Spool
from meshcoord_common.cli.commandline import silence_grpc
from meshcoord_common.rpc.credentials import TOKEN_VARIABLE
from meshcoord_common.rpc.tls import Tls
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import EXIT_FAILED, EXIT_USAGE, Error, OutcomeUnknown, UsageError
from meshcoord_protocol.job import Outcome, Phase

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 4.0
_FORGOTTEN = "its agent has gone while we were away, and has left no word of how."


class RemoteHost:
    _flags: Flags

    def __init__(
        self, parse: Callable[[list[str]], Flags], run_agent: Callable[[Flags], Outcome]
    ) -> None:
        self._parse = parse
        self._run_agent = run_agent
        self._spool: Spool | None = None
        self._offsets = {"news": 0, "stdout": 0, "stderr": 0}
        self._has_agent = self._is_over = False
        self._has_told_of_exit = self._has_told_of_disk = False
        self._spoke_at = time.monotonic()

    def serve(self) -> None:
        """Until the launcher has gone. A launch that has started an agent goes on without it."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        unread = b""
        with contextlib.suppress(BrokenPipeError):
            while not self._is_over:
                if select.select([0], [], [], _POLL_SECONDS)[0]:
                    if not (data := os.read(0, 2**16)):
                        break
                    *lines, unread = (unread + data).split(b"\n")
                    for line in lines:
                        self._obey(json.loads(line))
                self._pass_on()
        if not self._has_agent:
            self._clean_up()

    def _obey(self, request: News) -> None:
        spool = self._spool
        match request["kind"]:
            case "prepare":
                self._prepare(request)
            case "attach":
                self._spool, self._offsets = Spool(Path(request["folder"])), request["offsets"]
                self._has_agent = True
                self._send({"kind": "attached"})
            case "serve" if spool:
                spool.start("coordinator", lambda: self._be_coordinator(spool, request))
            case "route":
                self._route(**request["to"])
            case "start" if spool:
                spool.tell("started")
                spool.start("agent", lambda: self._be_agent(spool, request))
                self._has_agent = True
            case "stop" if spool:
                spool.tell("stopping")
                spool.signal("agent", request["signal"])
            case "close":
                self._clean_up()
                self._send({"kind": "clean"})
                self._is_over = True

    def _prepare(self, request: News) -> None:
        """Take on the launcher's folder and variables, and see that the script is here."""
        given = request["variables"]
        given.pop("LD_LIBRARY_PATH", None)  # It was put before the login's own as we started.
        paths = os.path.dirname(sys.executable), given.get("PATH"), os.environ.get("PATH")
        os.environ.update(given, PATH=os.pathsep.join(filter(None, paths)))
        os.environ["PWD"] = request["folder"]
        try:
            try:
                os.chdir(request["folder"])
            except OSError as error:
                raise UsageError(f"can't enter {request['folder']}: {error.strerror}.") from None
            self._flags = self._parse(request["arguments"])
            command_of(self._flags)
            self._spool = Spool.create()
        except (Error, OSError, click.ClickException) as error:
            self._send({"kind": "ended", "code": EXIT_USAGE, "error": str(error)})
            self._is_over = True
            return
        if request["token"]:
            os.environ[TOKEN_VARIABLE] = request["token"]
        self._send({"kind": "ready", "folder": str(self._spool.folder)})

    def _route(self, name: str, ips: list[str], port: int) -> None:
        try:
            # With TLS, we must dial the name in its certificate.
            host = name if self._flags.tls_ca else coordinator_route.choose(ips, name, port)
        except Error as error:
            self._send({"kind": "ended", "code": error.exit_code, "error": str(error)})
        else:
            self._send({"kind": "routed", "address": str(Address(host, port))})

    def _pass_on(self) -> None:
        if self._spool and not self._is_over:
            has_exited = self._has_agent and not self._spool.is_running("agent")
            if not self._has_told_of_disk and self._spool.is_full():
                self._has_told_of_disk = True
                text = f"warning: output is being lost, as the disk of {self._spool.folder} is full"
                self._send({"kind": "message", "text": text, "is_routine": False, "is_jobs": False})
            for news in self._spool.read(self._offsets):
                self._send(news)
                self._is_over |= news["kind"] == "closed"  # Another connection has cleaned up.
            if has_exited and not self._has_told_of_exit:
                self._has_told_of_exit = True
                is_known = self._spool.has_told("started")
                why = "its agent has died." if is_known else _FORGOTTEN
                self._send({"kind": "ended", "code": EXIT_FAILED, "error": why})
        if time.monotonic() - self._spoke_at >= HEARTBEAT_SECONDS:
            self._send({"kind": "heartbeat"})

    def _send(self, news: News) -> None:
        line = memoryview(b"\n" + MARK + json.dumps(news).encode() + b"\n")
        while line:
            line = line[os.write(1, line) :]
        self._spoke_at = time.monotonic()

    def _clean_up(self) -> None:
        if self._spool:
            for name in ("agent", "coordinator"):
                self._spool.end(name, _EXIT_SECONDS)
            self._spool.tell("closed")
            self._spool.remove()

    # These two run in processes of their own.

    def _be_coordinator(self, spool: Spool, request: News) -> None:
        silence_grpc()
        import asyncio

        from meshcoord_agent.connection.embedded_coordinator import serve_one_job

        def on_listening(port: int) -> None:
            spool.tell("listening", ips=ips, port=port)

        flags, ips = self._flags, coordinator_route.our_ips(request["name"])
        try:
            rdzv = read_rdzv_conf(flags.rdzv_conf, torchruns_backend(flags), lambda _: None)
            rdzv = replace(rdzv, join_timeout=flags.join_timeout or rdzv.join_timeout)
            token = None if flags.insecure else os.environ[TOKEN_VARIABLE]
            tls = Tls(flags.tls_cert, flags.tls_key, flags.tls_ca)
            job, port = request["job"], flags.master_port or 0
            asyncio.run(serve_one_job(job, port, token, tls, rdzv, flags.log_dir, on_listening))
        except Error as error:
            spool.tell("ended", code=error.exit_code, error=str(error))

    def _be_agent(self, spool: Spool, request: News) -> None:
        flags, served = self._flags, request["coordinator"]
        if served:
            flags = replace(flags, coordinator=served, master_port=None)
        if flags.devices is None and flags.nproc_per_node is None:
            flags = replace(flags, devices=request["devices"])
        launcher = Launcher(
            request["launcher"],
            request["node_rank"],
            owns_coordinator=bool(served),
            coordinator_is_here=request["has_coordinator"],
            is_stopping=lambda: spool.has_told("stopping"),
            tell=spool.tell,
        )
        flags = replace(
            flags,
            launcher=launcher,
            job=request["job"],
            host_id=request["name"],
            nnodes=tuple(request["nnodes"]),
            spares=request["spares"],
            topology=request["topology"] or flags.topology,
            token_file=None,
        )
        try:
            outcome = self._run_agent(flags)
            spool.tell(
                "ended", code=outcome.exit_code, phase=outcome.phase.value, text=outcome.message
            )
        except OutcomeUnknown as error:  # The launcher hears from every host, so it can tell.
            spool.tell("ended", code=error.exit_code, phase=Phase.SUCCEEDED.value)
        except Error as error:
            spool.tell("ended", code=error.exit_code, error=str(error))
        if not (spool.save_news() or flags.detach):
            # Then only we have it. A launcher that has read it ends this wait.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(GIVE_UP_SECONDS)
