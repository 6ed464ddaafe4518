"""Agents that have come to the coordinator and not into a job. A job that lacks hosts is told."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator

from meshcoord_common.rpc.credentials import TOKEN_VARIABLE
from meshcoord_coordinator.core.hosts.launch_clues import lacks_hosts
from meshcoord_coordinator.core.inputs import Clue
from meshcoord_coordinator.jobs.registry import Registry
from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_protocol.agent import Join
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_HOSTS
from meshcoord_protocol.text import one_line

log = logging.getLogger(__name__)
# An agent that embeds the coordinator sets up no logging.
log.addHandler(logging.NullHandler())

# An agent with no token tries again, in case one is about to show up in a shared home directory.
_LATE_TOKEN_SECONDS = 1.5
# Callers without the token are anyone, so they get little of our memory and time.
_MOST_CALLERS, _MEMORY_SECONDS = 64, 60.0


class Strays:
    def __init__(self, is_embedded: bool) -> None:
        self._is_embedded = is_embedded
        # When each IP was first refused; None once that has been told.
        self._refused_at: dict[str, float | None] = {}
        self._forget_at = 0.0
        self._of_other_versions: set[tuple[str, str]] = set()

    def on_bad_token(self, registry: Registry, ip: str, has_one: bool) -> None:
        if (now := time.monotonic()) >= self._forget_at:
            self._refused_at, self._forget_at = {}, now + _MEMORY_SECONDS
        if ip not in self._refused_at and len(self._refused_at) >= _MOST_CALLERS:
            return
        since = self._refused_at.setdefault(ip, now)
        if since is None or (not has_one and now < since + _LATE_TOKEN_SECONDS):
            return
        self._refused_at[ip] = None
        text = (
            f"an agent at {ip} was turned away: it has {'another' if has_one else 'no'} token. "
            "Run `coordinator token` on the coordinator's machine, give the output to that agent "
            f"in {TOKEN_VARIABLE}, and start it again."
        )
        for run in _short_of_hosts(registry):
            run.apply(Clue(ip, text))

    def on_other_version(self, registry: Registry, ip: str, job: str, why: str) -> None:
        """Such an agent tries again twice a second, for as long as it has workers."""
        if (ip, job) in self._of_other_versions:
            return
        if len(self._of_other_versions) >= MAX_HOSTS:
            self._of_other_versions.clear()
        self._of_other_versions.add((ip, job))
        text = f"an agent at {ip} was turned away: {why}"
        log.warning("job %s: %s", job, text)
        for run in _short_of_hosts(registry):
            if run.job.record.job == job:
                run.apply(Clue(ip, text, is_urgent=True))

    def on_refusal(self, registry: Registry, join: Join, refusal: UsageError) -> None:
        why = one_line(" ".join(str(refusal).split()))
        for run in _short_of_hosts(registry):
            if run.job.record.job == join.job:
                host = f"{join.host.id} at {join.host.address}"
                run.apply(Clue(join.host.id, f"host {host} was turned away: {why}"))

    def on_new_job(self, registry: Registry, new: JobRunner) -> None:
        """It may be the same launch as an earlier one, under a name that each host has made up."""
        for old in _short_of_hosts(registry):
            if old is not new and old.job.record.spec == new.job.record.spec:
                for one, other in ((old, new), (new, old)):
                    text = (
                        f"host {next(iter(other.job.hosts))} has come to the same coordinator with "
                        f"the same flags, but for job {other.job.record.job}. If they are one job, "
                        "give every host the same --rdzv-id or --job."
                    )
                    # A shared coordinator may well have two such jobs.
                    one.apply(Clue("", text, is_urgent=self._is_embedded))
                return


def _short_of_hosts(registry: Registry) -> Iterator[JobRunner]:
    return (run for run in registry.latest_runs() if lacks_hosts(run.job))
