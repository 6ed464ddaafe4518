"""The coordinator's figures for Prometheus. No label holds a name, so there are always as many."""

from __future__ import annotations

from collections import Counter as Tally

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.exposition import generate_latest

from meshcoord_common.reports.advice import looks_stuck
from meshcoord_coordinator.jobs.leadership import Leadership
from meshcoord_coordinator.jobs.metrics_hooks import MetricsHooks
from meshcoord_coordinator.jobs.timeline import PLANNED
from meshcoord_coordinator.views.status import host_states
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Phase
from meshcoord_protocol.operator import HostState

_ENDED = tuple(phase for phase in Phase if phase.is_final)
_LIVE = tuple(phase for phase in Phase if not phase.is_final)
_START_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


class Metrics(MetricsHooks):
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        disable_created_metrics()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "meshcoord", registry=registry)

        def counter(name: str, meaning: str, label: str, values: tuple[str, ...]) -> Counter:
            made = Counter(name, meaning, [label], "meshcoord", registry=registry)
            for value in values:
                made.labels(value)  # A series that begins at 1 would show no increase.
            return made

        def start_times(name: str, meaning: str) -> Histogram:
            made = Histogram(
                name, meaning, ["until"], "meshcoord", registry=registry, buckets=_START_BUCKETS
            )
            for stage in ("started", "initialized"):
                made.labels(stage)
            return made

        self._jobs = gauge("jobs", "Jobs, by the phase of their latest run", "phase")
        self._hosts = gauge("hosts", "Hosts of live jobs, spares among them", "state")
        self._step_age = gauge("step_age_seconds", "The longest that a job has made no step")
        self._down = gauge(
            "not_running_seconds", "The longest that a live job has not been running"
        )
        self._stuck = gauge("stuck_jobs", "Running jobs that are reported as stuck")
        self._stragglers = gauge("stragglers", "Ranks that are named as slow")
        self._share = gauge("running_ratio", "The share of job_seconds_total spent running")
        self._leader = gauge("leader", "1 while this coordinator leads and can reach its store")
        self._term = gauge("term", "The term in which it leads, or 0")
        self._store_up = gauge("store_up", "1 while it can use its store")
        self._seconds = counter("job_seconds", "Time that jobs have spent", "phase", _LIVE)
        self._ended = counter("ended_jobs", "Jobs that have ended", "phase", _ENDED)
        self._restarts = counter("restarts", "New generations", "cause", (*FailureKind, PLANNED))
        self._startup = start_times("startup_seconds", "From a job's first join")
        self._recovery = start_times("recovery_seconds", "From the end of a generation")
        self._commits = Histogram(
            "store_commit_seconds", "One batch of writes", namespace="meshcoord", registry=registry
        )
        self._all_seconds = self._running_seconds = 0.0

    def time_passed(self, phase: Phase, seconds: float) -> None:
        if phase in _LIVE:
            self._seconds.labels(phase).inc(seconds)
            self._all_seconds += seconds
            if phase is Phase.RUNNING:
                self._running_seconds += seconds

    def restarted(self, cause: str) -> None:
        self._restarts.labels(cause).inc()

    def came_up(self, stage: str, seconds: float, is_restart: bool) -> None:
        (self._recovery if is_restart else self._startup).labels(stage).observe(seconds)

    def ended(self, phase: Phase) -> None:
        self._ended.labels(phase).inc()

    def committed(self, seconds: float) -> None:
        self._commits.observe(seconds)

    def exposition(self, leadership: Leadership) -> bytes:
        term = leadership.term
        runs = term.registry.latest_runs() if term else []
        live = [run for run in runs if not run.job.record.outcome]
        for run in live:
            run.timeline.count_time()

        phases = Tally(run.job.record.phase for run in runs)
        for phase in Phase:
            self._jobs.labels(phase).set(phases[phase])
        states = Tally(state for run in live for state in host_states(run.job))
        for state in HostState:
            self._hosts.labels(state).set(states[state])
        running = (run for run in live if run.job.record.phase is Phase.RUNNING)
        statuses = [run.summary() for run in running]
        self._stuck.set(sum(map(looks_stuck, statuses)))
        self._stragglers.set(sum(len(status.stragglers) for status in statuses))
        ages = (s.step_age or 0 for s in statuses if not (s.progress and s.progress.is_inferred))
        self._step_age.set(max(ages, default=0))
        self._down.set(max((run.timeline.seconds_not_running for run in live), default=0))
        self._share.set(self._running_seconds / self._all_seconds if self._all_seconds else 1)
        self._leader.set(leadership.is_ready)
        self._term.set(term.number if term else 0)
        self._store_up.set(not leadership.trouble)
        return generate_latest(self._registry)
