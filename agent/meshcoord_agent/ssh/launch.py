"""One launch on many hosts: see that they are ready, start them, and follow them to the end."""

from __future__ import annotations

import contextlib
import os
import queue
import resource
import secrets
import shlex
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from math import inf
from pathlib import Path

from meshcoord_agent.config.flags import Flags
from meshcoord_agent.output.agent_log import AgentLog
from meshcoord_agent.output.console import Console
from meshcoord_agent.ssh.connection import HostConnection
from meshcoord_agent.ssh.merged_messages import MergedMessages
from meshcoord_agent.ssh.spool import News
from meshcoord_agent.ssh.targets import read_targets, size_of_job, variables_to_pass
from meshcoord_common.local_jobs import LocalJob, advertising, tls_files
from meshcoord_common.rpc.credentials import ensure_token, find_token
from meshcoord_common.rpc.tls import Tls
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import (
    EXIT_FAILED,
    EXIT_SUCCEEDED,
    EXIT_USAGE,
    Error,
    UsageError,
    exit_code_for_signal,
)
from meshcoord_protocol.job import Outcome, Phase
from meshcoord_protocol.limits import check_name
from meshcoord_protocol.text import count, folded

# For a host's first answer: until we name it, and until we do without it.
_SLOW_SECONDS, _CONNECT_SECONDS = 4.0, 15.0
# For a host that is out of contact, once the others have ended.
_STRAGGLER_SECONDS = 3.0
_CLOSE_SECONDS = 10.0
# The first stops the job, and the second kills its workers. After the third we no longer wait.
_MOST_INTERRUPTS = 3


def launch(flags: Flags) -> tuple[AgentLog, Outcome]:
    """Run the job on the hosts that the flags list. With --detach, success is its launch."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    log = AgentLog(flags.log_format)
    with contextlib.closing(Console(log)) as console:
        return log, Launch(flags, console).run()


class Launch:
    def __init__(self, flags: Flags, console: Console) -> None:
        self._flags = flags
        self._console = console
        self._targets = read_targets(flags)
        self._fewest, self._most = size_of_job(flags, len(self._targets))
        self._id = secrets.token_hex(8)
        # A name of its own keeps it out of another launch's job.
        stem = Path(flags.script).name.removesuffix(".py")[:64] if flags.script else "check"
        self._job = console.log.fields["job"] = (
            flags.job or flags.rdzv_id or f"{stem}-{self._id[:4]}"
        )
        check_name("the job name", self._job)
        self._token = None
        if not flags.insecure:
            self._token = (find_token if flags.coordinator else ensure_token)(flags.token_file)

        self._hosts: list[HostConnection] = []
        self._inbox: queue.SimpleQueue[tuple[HostConnection, News] | signal.Signals]
        self._inbox = queue.SimpleQueue()
        self._messages = MergedMessages(console.say)
        # Where the coordinator that we have started listens.
        self._served: News | None = None
        self._run_ids: dict[HostConnection, str] = {}
        self._endings: dict[HostConnection, News] = {}
        self._outcome: Outcome | None = None
        self._signals: list[signal.Signals] = []
        self._has_started = False

    def run(self) -> Outcome:
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, lambda number, _: self._inbox.put(signal.Signals(number)))
        leaves_running = False
        try:
            self._connect()
            if not self._signals:
                self._start()
                leaves_running = self._detach() if self._flags.detach else self._follow()
        finally:
            self._close(cleans_up=not leaves_running)
        if self._signals:
            code = exit_code_for_signal(self._signals[0])
            return Outcome(Phase.STOPPED, code, f"got {self._signals[0].name}")
        if leaves_running:
            return Outcome(Phase.RUNNING, EXIT_SUCCEEDED, "")
        return self._outcome or self._outcome_from_hosts()

    # The steps.

    def _connect(self) -> None:
        flags, ssh = self._flags, _ssh_command(self._flags)
        prepare = {
            "kind": "prepare",
            "folder": _folder(),
            "arguments": sys.argv[1:],
            "variables": variables_to_pass(flags.export),
            "token": self._token,
        }
        for target in self._targets:
            fds = self._console.open_streams().fds
            self._hosts.append(
                HostConnection(target, ssh, fds, lambda *news: self._inbox.put(news))
            )
        # The last is the likeliest to be a spare, so the loss of a host that trains spares it.
        serving = None if flags.coordinator else self._hosts[-1]
        for host in reversed(self._hosts):
            host.open(prepare, *([_serve(host)] if host is serving else []))

        def silent() -> list[HostConnection]:
            return [host for host in self._alive if not host.folder]

        def is_settled() -> bool:
            return not silent() or bool(self._signals)

        patience = flags.join_timeout or _CONNECT_SECONDS + len(self._hosts) / 10
        if not self._until(is_settled, min(patience, _SLOW_SECONDS)):
            self._console.say(f"waiting for ssh to {_names(silent())}: no answer yet")
            self._until(is_settled, patience - _SLOW_SECONDS)
        for host in () if self._signals else silent():
            why = f"ssh got no answer in {patience:.0f} s. --join-timeout gives it longer."
            self._endings[host] = {"code": EXIT_FAILED, "error": why}
            host.close(cleans_up=True)

        if not self._signals:
            self._check_enough(self._alive)
        if serving:
            self._await_coordinator(serving)

    def _await_coordinator(self, serving: HostConnection) -> None:
        """If this host can't run it, the one before does."""
        if not self._until(lambda: self._served or self._signals or serving in self._endings, 60):
            self._endings[serving] = {"code": EXIT_FAILED, "error": "no coordinator came up."}
        if serving in self._endings and not self._signals:
            self._check_enough(self._alive)
            self._served, serving = None, self._alive[-1]
            serving.send(_serve(serving))
            self._await_coordinator(serving)

    def _start(self) -> None:
        for line in _failures(self._endings):
            self._console.say(f"warning: going on without {line}")
        hosts, self._has_started = self._alive, True
        spares = max(0, len(hosts) - self._most)
        is_ordered = self._fewest == self._most and not any(h.target.topology for h in hosts)
        # Other launches may bring the rest, and their own first hosts.
        is_ordered = is_ordered and len(hosts) >= self._most and not self._may_join_another
        where = f", with its coordinator at {self._address}" if self._served else ""
        self._console.say(
            f"job {self._job}, on {count(len(hosts), 'host')}{where}", is_routine=True
        )
        for number, host in enumerate(hosts):
            request = {"kind": "start", "launcher": self._id, "job": self._job, **vars(host.target)}
            request |= {"nnodes": [self._fewest, self._most], "spares": spares}
            node_rank = number if is_ordered and number < self._most else None
            host.send(request | {"coordinator": self._served, "node_rank": node_rank})

    def _detach(self) -> bool:
        self._until(
            lambda: self._signals or self._run_ids.keys() >= {*self._alive}, _CONNECT_SECONDS
        )
        if self._signals or not self._alive:
            return self._follow()
        job, first = shlex.quote(self._job), self._alive[0]
        where = f"--coordinator {self._flags.coordinator or self._address}"
        lines = [
            f"job {self._job} goes on by itself. To see it:",
            f"  coordinator status {job} --watch {where}",
            f"  coordinator logs {job} --follow {where}",
            f"  coordinator wait {job} {where}",
            f"  coordinator stop {job} {where}",
            f"Each host keeps its output, as {first.target.name} does in {first.folder}",
        ]
        self._console.report("\n".join(lines))
        return True

    def _follow(self) -> bool:
        """Returns whether we have left before the job's end."""

        def is_over() -> bool:
            is_ending = self._outcome or self._signals
            awaited = (host for host in self._alive if host.is_connected or not is_ending)
            return (
                not any(awaited) or len(self._signals) >= _MOST_INTERRUPTS or self._has_only_spares
            )

        with advertising(self._describe) if self._served else contextlib.nullcontext():
            self._until(is_over, inf)
        if not self._has_only_spares:
            self._until(lambda: not self._alive, _STRAGGLER_SECONDS)
        if unreached := [host for host in self._alive if not host.is_connected]:
            self._console.say(
                f"warning: can't reach {_names(unreached)}, to see that nothing is left"
            )
        return False

    def _close(self, cleans_up: bool) -> None:
        self._messages.proceed(time.monotonic(), is_hurried=True)
        for host in self._hosts:
            host.close(cleans_up)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for host in self._hosts:
            host.wait_until_closed(deadline)

    # What we know.

    @property
    def _alive(self) -> list[HostConnection]:
        return [host for host in self._hosts if host not in self._endings]

    @property
    def _address(self) -> Address:
        assert self._served
        return Address(self._served["name"], self._served["port"])

    @property
    def _may_join_another(self) -> bool:
        return bool(self._flags.coordinator and (self._flags.job or self._flags.rdzv_id))

    @property
    def _has_only_spares(self) -> bool:
        """Whether every rank has finished, though the coordinator was lost and never said so."""
        finished = sum(ending.get("phase") == Phase.SUCCEEDED for ending in self._endings.values())
        return not self._outcome and finished >= self._most

    def _describe(self) -> LocalJob:
        assert self._served
        flags, port = self._flags, self._served["port"]
        tls = tls_files(Tls(flags.tls_cert, flags.tls_key, flags.tls_ca))
        hosts = [self._served["name"], *self._served["ips"][:1]]
        where = ",".join(str(Address(host, port)) for host in hosts)
        return LocalJob(self._job, min(self._run_ids.values(), default=""), where, self._token, tls)

    def _check_enough(self, hosts: list[HostConnection]) -> None:
        if len(hosts) < min(self._fewest, len(self._hosts)):
            is_usage = all(ending["code"] == EXIT_USAGE for ending in self._endings.values())
            raise (UsageError if is_usage else Error)("\n".join(_failures(self._endings)))

    def _outcome_from_hosts(self) -> Outcome:
        """For a job whose coordinator has not said how it ended."""
        if self._has_only_spares:
            return Outcome(Phase.SUCCEEDED, EXIT_SUCCEEDED, "every worker exited with 0")
        ending = max(
            self._endings.values(), key=lambda e: (e.get("phase") == Phase.FAILED, e["code"])
        )
        if ending.get("phase") in (Phase.FAILED, Phase.STOPPED):
            return Outcome(Phase(ending["phase"]), ending["code"], ending["text"])
        return Outcome(Phase.FAILED, EXIT_FAILED, "\n".join(_failures(self._endings)))

    # News.

    def _until(self, condition: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and (now := time.monotonic()) < deadline:
            with contextlib.suppress(queue.Empty):
                pause = min(deadline, self._messages.deadline, now + 1) - now
                if isinstance(item := self._inbox.get(timeout=max(0, pause)), signal.Signals):
                    self._on_signal(item)
                else:
                    self._on_news(*item)
            self._messages.proceed(time.monotonic())
        return bool(condition())

    def _on_signal(self, signum: signal.Signals) -> None:
        self._signals.append(signum)
        self._console.hurry()
        for host in self._alive if self._has_started else ():
            host.send({"kind": "stop", "signal": signum})

    def _on_news(self, host: HostConnection, news: News) -> None:
        def say(text: str, is_routine: bool = False, is_jobs: bool = False) -> None:
            self._messages.add(time.monotonic(), host.target.name, text, is_routine, is_jobs)

        match news["kind"]:
            case "message":
                say(news["text"], news["is_routine"], news["is_jobs"])
            case "report":
                self._console.report(news["text"])
            case "listening":
                self._served = {"name": host.target.name, "ips": news["ips"], "port": news["port"]}
            case "joined":
                self._run_ids[host] = news["run_id"]
            case "outcome":
                self._outcome = Outcome(Phase(news["phase"]), news["code"], news["text"])
            case "dropped" if host not in self._endings:
                say(f"lost the connection: {news['why']} The job goes on, and we keep trying.")
            case "attached" if host not in self._endings:
                say("connected again", is_routine=True)
                for signum in self._signals[:1]:
                    host.send({"kind": "stop", "signal": signum})
            case "ended" if host not in self._endings:
                self._endings[host] = news
                if self._has_started and not (self._signals or self._outcome):
                    self._on_early_end(news, say)

    def _on_early_end(self, ending: News, say: Callable[[str], None]) -> None:
        if "error" not in ending:
            return
        # The job will miss a host that it has had. It doesn't know of one that never came.
        came = (
            h
            for h, end in self._endings.items()
            if h in self._run_ids and end["code"] != EXIT_USAGE
        )
        self._check_enough([*self._alive, *came])
        say(ending["error"])


def _serve(host: HostConnection) -> News:
    return {"kind": "serve", "name": host.target.name}


def _ssh_command(flags: Flags) -> list[str]:
    try:
        # With a terminal, which a config may ask for, the token would be echoed.
        return shlex.split(flags.ssh or "") or ["ssh", "-T"]
    except ValueError as error:
        raise UsageError(f"can't read --ssh {flags.ssh!r}: {str(error).lower()}.") from None


def _folder() -> str:
    """As the user knows it. Where its links lead may differ from host to host."""
    with contextlib.suppress(OSError):
        if os.path.isabs(typed := os.environ.get("PWD", "")) and os.path.samefile(typed, "."):
            return typed
    return os.getcwd()


def _names(hosts: Iterable[HostConnection]) -> str:
    return folded(host.target.name for host in hosts)


def _failures(endings: dict[HostConnection, News]) -> list[str]:
    """A line for each error, with the hosts that have had it."""
    by_error: dict[str, list[HostConnection]] = defaultdict(list)
    for host, ending in endings.items():
        if "error" in ending:
            by_error[ending["error"]].append(host)
    return [f"{_names(hosts)}: {error}" for error, hosts in by_error.items()]
