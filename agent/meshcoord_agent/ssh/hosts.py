"""The hosts of a launch as the launcher knows them, kept up to date from their news."""

from __future__ import annotations

import contextlib
import queue
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from math import inf

from meshcoord_agent.output.console import Console
from meshcoord_agent.ssh.connection import HostConnection, Ssh
from meshcoord_agent.ssh.merged_messages import MergedMessages
from meshcoord_agent.ssh.spool import News
from meshcoord_agent.ssh.targets import Target
from meshcoord_protocol.errors import EXIT_FAILED, EXIT_SUCCEEDED, EXIT_USAGE
from meshcoord_protocol.job import Outcome, Phase
from meshcoord_protocol.text import folded

_CLOSE_SECONDS = 10.0


class Hosts:
    def __init__(self, targets: Iterable[Target], ssh: Ssh, console: Console) -> None:
        self._console = console
        self._messages = MergedMessages(console.say)
        self._inbox = queue.SimpleQueue[tuple[HostConnection, News] | signal.Signals]()
        self.all = [
            HostConnection(
                target,
                ssh,
                console.open_streams(label=target.name).fds,
                lambda *n: self._inbox.put(n),
            )
            for target in targets
        ]
        # The name, IPs and port of the coordinator that we have started.
        self.served: News | None = None
        # How far each has got: the address that it will dial, the run that it has joined, its end.
        self.routes: dict[HostConnection, str] = {}
        self.run_ids: dict[HostConnection, str] = {}
        self.endings: dict[HostConnection, News] = {}
        # As the coordinator has told it.
        self.outcome: Outcome | None = None
        # When an agent last gave up on the coordinator, and ended with its own workers' result.
        self.ended_alone_at = -inf
        # Those that we have been sent.
        self.signals: list[signal.Signals] = []
        self.have_started = False

    @property
    def alive(self) -> list[HostConnection]:
        return [host for host in self.all if host not in self.endings]

    @property
    def taking_part(self) -> list[HostConnection]:
        """Those that the job has had or will have. It knows nothing of one that never came."""
        ended = self.endings.items()
        return self.alive + [
            h for h, end in ended if h in self.run_ids and end["code"] != EXIT_USAGE
        ]

    @property
    def finished(self) -> int:
        return sum(ending.get("phase") == Phase.SUCCEEDED for ending in self.endings.values())

    def failures(self) -> list[str]:
        """A line for each error, with the hosts that have had it."""
        by_error: dict[str, list[HostConnection]] = defaultdict(list)
        for host, ending in self.endings.items():
            if "error" in ending:
                by_error[ending["error"]].append(host)
        return [f"{names(hosts)}: {error}" for error, hosts in by_error.items()]

    def outcome_without_coordinator(self, needed: int) -> Outcome:
        if self.finished >= needed:
            return Outcome(Phase.SUCCEEDED, EXIT_SUCCEEDED, "every worker exited with 0")
        for phase in (Phase.FAILED, Phase.STOPPED):
            if ending := next((e for e in self.endings.values() if e.get("phase") == phase), None):
                return Outcome(phase, ending["code"], ending["text"])
        lines = self.failures()
        if self.alive:
            lines.append(f"{names(self.alive)}: out of contact.")
        why = "the coordinator was lost, and not every host's workers are known to have finished"
        return Outcome(Phase.FAILED, EXIT_FAILED, "\n".join([f"{why}.", *lines]))

    def give_up(self, hosts: Iterable[HostConnection], why: str) -> None:
        for host in hosts:
            self.endings[host] = {"code": EXIT_FAILED, "error": why}
            host.close(cleans_up=True)

    def interrupt(self, signum: int, _frame: object) -> None:
        """A signal handler."""
        self._inbox.put(signal.Signals(signum))

    def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Take in news until the condition holds. False if the time ran out first."""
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

    def close(self, cleans_up: bool) -> list[HostConnection]:
        """Returns those that were to clean up, and are not known to have."""
        self._messages.proceed(time.monotonic(), is_hurried=True)
        for host in self.all:
            host.close(cleans_up)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for host in self.all:
            host.wait_until_closed(deadline)
        return [host for host in self.all if cleans_up and host.has_agent and not host.is_clean]

    def _on_signal(self, signum: signal.Signals) -> None:
        self.signals.append(signum)
        self._console.hurry()
        for host in self.alive if self.have_started else ():
            host.send({"kind": "stop", "signal": signum})

    def _on_news(self, host: HostConnection, news: News) -> None:
        def say(text: str, is_routine: bool = False, is_jobs: bool = False) -> None:
            self._messages.add(time.monotonic(), host.target.name, text, is_routine, is_jobs)

        is_training = self.have_started and not (self.signals or self.outcome)
        match news["kind"]:
            case _ if host in self.endings:
                pass
            case "message":
                say(news["text"], news["is_routine"], news["is_jobs"])
            case "report":
                self._console.report(news["text"])
            case "listening":
                self.served = {"name": host.target.name, "ips": news["ips"], "port": news["port"]}
            case "routed":
                self.routes[host] = news["address"]
            case "joined":
                self.run_ids[host] = news["run_id"]
            case "outcome":
                self.outcome = Outcome(Phase(news["phase"]), news["code"], news["text"])
            case "dropped" if is_training:
                say(f"lost the connection: {news['why']} That ends nothing, and we keep trying.")
            case "attached":
                say("connected again", is_routine=True)
                for signum in self.signals[:1]:
                    host.send({"kind": "stop", "signal": signum})
            case "ended":
                self.endings[host] = news
                if is_training and news.get("phase") in (Phase.SUCCEEDED, Phase.FAILED):
                    self.ended_alone_at = time.monotonic()
                elif is_training and "error" in news and host in self.taking_part:
                    say(news["error"])


def names(hosts: Iterable[HostConnection]) -> str:
    return folded(host.target.name for host in hosts)
