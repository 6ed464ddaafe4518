"""One launch on many hosts: see that they are ready, start them, and follow them to the end."""

from __future__ import annotations

import contextlib
import os
import resource
import secrets
import shlex
import signal
import sys
import time
from collections.abc import Callable
from math import inf
from pathlib import Path

from meshcoord_agent.config.flags import Flags
from meshcoord_agent.config.hostnames import ips_of
from meshcoord_agent.output.agent_log import AgentLog
from meshcoord_agent.output.console import Console
from meshcoord_agent.ssh.connection import HostConnection, Ssh
from meshcoord_agent.ssh.hosts import Hosts, names
from meshcoord_agent.ssh.spool import News
from meshcoord_agent.ssh.targets import read_targets, size_of_job
from meshcoord_agent.ssh.variables import variables_to_pass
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
from meshcoord_protocol.text import count

# For a host's answer: until we name it, and until we do without it.
_SLOW_SECONDS, _ANSWER_SECONDS = 4.0, 15.0
# For a host that is out of contact, once the others have ended.
_STRAGGLER_SECONDS = 3.0
# A host that is out of contact this soon after an agent gave up on the coordinator is why it did.
_SAME_LOSS_SECONDS = 60.0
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
        targets = read_targets(flags)
        self._fewest, self._most = size_of_job(flags, len(targets))
        self._variables = variables_to_pass(flags, console.say)
        self._patience = flags.join_timeout or _ANSWER_SECONDS + len(targets) / 10
        self._id = secrets.token_hex(8)
        # A name of its own keeps it out of another launch's job.
        stem = Path(flags.script).name.removesuffix(".py")[:64] if flags.script else "check"
        self._job = flags.job or flags.rdzv_id or f"{stem}-{self._id[:4]}"
        check_name("the job name", self._job)
        console.log.fields["job"] = self._job
        self._token = None
        if not flags.insecure:
            self._token = (find_token if flags.coordinator else ensure_token)(flags.token_file)
        self._hosts = Hosts(
            targets, Ssh(_ssh_command(flags), self._variables, self._patience), console
        )

    def run(self) -> Outcome:
        hosts, leaves_running = self._hosts, False
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, hosts.interrupt)
        try:
            self._connect()
            if not hosts.signals:
                self._start()
                leaves_running = True  # A crash of ours must not end the job.
                if not (self._flags.detach and self._detach()):
                    self._follow()
                    leaves_running = False
        except Error:
            leaves_running = False
            raise
        finally:
            self._warn_of(hosts.close(cleans_up=not leaves_running))
        return Outcome(Phase.RUNNING, EXIT_SUCCEEDED, "") if leaves_running else self._outcome()

    def _connect(self) -> None:
        hosts = self._hosts
        prepare = {
            "kind": "prepare",
            "folder": _folder(),
            "arguments": sys.argv[1:],
            "variables": self._variables,
            "token": self._token,
        }
        # The last is the likeliest to be a spare, so the loss of a host that trains spares it.
        serving = None if self._flags.coordinator else hosts.all[-1]
        for host in reversed(hosts.all):
            host.open(prepare, *([self._serve(host)] if host is serving else []))
        self._await_all("an answer by ssh", lambda host: bool(host.folder))
        if serving:
            self._await_coordinator(serving)
        if hosts.served:
            for host in hosts.alive:
                host.send({"kind": "route", "to": hosts.served})
            self._await_all("a route to the coordinator", hosts.routes.__contains__)

    def _await_coordinator(self, serving: HostConnection) -> None:
        """If this host can't run it, the one before does."""
        hosts = self._hosts
        self._await_all("the coordinator", lambda host: host is not serving or bool(hosts.served))
        if serving in hosts.endings and not hosts.signals:
            hosts.served, serving = None, hosts.alive[-1]
            serving.send(self._serve(serving))
            self._await_coordinator(serving)

    def _await_all(self, what: str, is_there: Callable[[HostConnection], bool]) -> None:
        """Do without the hosts that don't get there in time. Raises an Error if too few remain."""
        hosts = self._hosts

        def late() -> list[HostConnection]:
            return [] if hosts.signals else [host for host in hosts.alive if not is_there(host)]

        def is_settled() -> bool:
            return not late()

        if not hosts.until(is_settled, min(self._patience, _SLOW_SECONDS)):
            self._console.say(f"{names(late())}: waiting for {what}")
            hosts.until(is_settled, self._patience - _SLOW_SECONDS)
        why = f"gave up after {self._patience:.0f} s of waiting for {what}"
        hosts.give_up(late(), f"{why}. --join-timeout waits longer.")
        self._check_enough()

    def _start(self) -> None:
        flags, hosts = self._flags, self._hosts.alive
        if not flags.script:
            self._fewest = self._most = len(hosts)
        for line in self._hosts.failures() if flags.script else ():
            self._console.say(f"warning: going on without {line}")
        served = self._hosts.served
        where = (
            f", with its coordinator at {Address(served['name'], served['port'])}" if served else ""
        )
        self._console.say(
            f"job {self._job}, on {count(len(hosts), 'host')}{where}", is_routine=True
        )

        # Another launch may bring some of the job's hosts.
        is_ours_alone = len(hosts) >= self._most and not (flags.coordinator and flags.job)
        has_topology = any(host.target.topology for host in hosts)
        is_ordered = is_ours_alone and self._fewest == self._most and not has_topology
        self._hosts.have_started = True
        for number, host in enumerate(hosts):
            request = {
                "kind": "start",
                "launcher": self._id,
                "job": self._job,
                "nnodes": [self._fewest, self._most],
                "spares": max(0, len(hosts) - self._most),
                "node_rank": number if is_ordered and number < self._most else None,
                "coordinator": self._hosts.routes.get(host),
                "has_coordinator": bool(served and served["name"] == host.target.name),
            }
            host.send(request | vars(host.target))

    def _detach(self) -> bool:
        """False if the job is over already."""
        hosts, job = self._hosts, shlex.quote(self._job)
        self._await_all("its agent to join the job", hosts.run_ids.__contains__)
        if hosts.signals or not hosts.alive:
            return False
        where, first = f"--coordinator {self._coordinator()}", hosts.alive[0]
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

    def _follow(self) -> None:
        hosts = self._hosts

        def has_only_spares() -> bool:
            """Every rank has finished, though the coordinator was lost and never said so."""
            return not hosts.outcome and hosts.finished >= self._most

        def is_over() -> bool:
            self._check_enough()
            is_lost = time.monotonic() < hosts.ended_alone_at + _SAME_LOSS_SECONDS
            is_ending = hosts.outcome or hosts.signals or is_lost
            awaited = [host for host in hosts.alive if host.is_connected or not is_ending]
            return not awaited or has_only_spares() or len(hosts.signals) >= _MOST_INTERRUPTS

        with advertising(self._describe) if hosts.served else contextlib.nullcontext():
            hosts.until(is_over, inf)
        hosts.until(lambda: not hosts.alive or has_only_spares(), _STRAGGLER_SECONDS)

    def _check_enough(self) -> None:
        """A check with no script tests the hosts that it can."""
        hosts = self._hosts
        needed = (
            min(self._fewest, len(hosts.all)) if self._flags.script or hosts.have_started else 1
        )
        if len(hosts.taking_part) < needed and not (hosts.signals or hosts.outcome):
            is_usage = all(ending["code"] == EXIT_USAGE for ending in hosts.endings.values())
            raise (UsageError if is_usage else Error)("\n".join(hosts.failures()))

    def _outcome(self) -> Outcome:
        hosts = self._hosts
        if hosts.signals:
            code = exit_code_for_signal(hosts.signals[0])
            return Outcome(Phase.STOPPED, code, f"got {hosts.signals[0].name}")
        outcome = hosts.outcome or hosts.outcome_without_coordinator(self._most)
        if not self._flags.script and self._most < len(hosts.all):
            lines = [] if outcome.phase is Phase.SUCCEEDED else [outcome.message]
            lines += ["not every host could be checked:", *hosts.failures()]
            return Outcome(Phase.FAILED, EXIT_FAILED, "\n".join(lines))
        return outcome

    def _warn_of(self, unreached: list[HostConnection]) -> None:
        if not unreached:
            return
        warning = f"warning: can't reach {names(unreached)}, to see that nothing is left there"
        if self._hosts.signals and not any(host.is_clean for host in self._hosts.all):
            stop = f"coordinator stop {shlex.quote(self._job)} --coordinator {self._coordinator()}"
            warning += f". The job may still be running. To stop it: {stop}"
        self._console.say(warning)

    def _serve(self, host: HostConnection) -> News:
        return {"kind": "serve", "name": host.target.name, "job": self._job}

    def _coordinator(self) -> str:
        """As this machine can dial it. The name in the list may be an alias that only ssh knows."""
        if not (served := self._hosts.served):
            return str(self._flags.coordinator)
        goes_by_name = self._flags.tls_ca or not served["ips"] or ips_of(served["name"])
        return str(Address(served["name"] if goes_by_name else served["ips"][0], served["port"]))

    def _describe(self) -> LocalJob:
        flags, run_id = self._flags, min(self._hosts.run_ids.values(), default="")
        tls = tls_files(Tls(flags.tls_cert, flags.tls_key, flags.tls_ca))
        return LocalJob(self._job, run_id, self._coordinator(), self._token, tls)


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
