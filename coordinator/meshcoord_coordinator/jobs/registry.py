"""All the runs that one coordinator knows, by id and by job name."""

from __future__ import annotations

import asyncio
import secrets
from collections import deque
from itertools import islice

from meshcoord_coordinator.core import catch_up
from meshcoord_coordinator.core.hosts import relaunch
from meshcoord_coordinator.core.hosts.admission import admit
from meshcoord_coordinator.core.inputs import Claimed, Recovered, StopRequested
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.wait_reasons import reason
from meshcoord_coordinator.jobs.announcer import OnEvent
from meshcoord_coordinator.jobs.commit_queue import CommitQueue
from meshcoord_coordinator.jobs.device_sharing import Holder, grant
from meshcoord_coordinator.jobs.metrics_hooks import MetricsHooks
from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_coordinator.jobs.timeline import Timeline
from meshcoord_coordinator.stores import schema
from meshcoord_protocol.agent import Join, StoreTrouble
from meshcoord_protocol.errors import NotFound, Unavailable, UsageError
from meshcoord_protocol.job import Host
from meshcoord_protocol.limits import MAX_LIVE_JOBS, check_name
from meshcoord_protocol.operator import Chapter, Event
from meshcoord_protocol.storage import Record
from meshcoord_protocol.text import did_you_mean, listed

MAX_ENDED_RUNS = 200
_MOST_EARLIER_RUNS = 5


class Registry:
    def __init__(
        self,
        commits: CommitQueue,
        stored: list[schema.StoredRun],
        host_timeout: float,
        hooks: MetricsHooks,
        on_event: OnEvent | None = None,
    ) -> None:
        self._on_event = on_event
        self.has_runs = asyncio.Event()
        self._commit_queue = commits
        self._hooks = hooks
        self._host_timeout = host_timeout
        self._by_id: dict[str, JobRunner] = {}
        self._by_name: dict[str, JobRunner] = {}
        self._ended: deque[JobRunner] = deque()
        # Who was last given each accelerator, by run and host. They may have gone since.
        self._granted: dict[str, tuple[str, str]] = {}
        self._serial = stored[-1].record.serial if stored else 0
        for old in stored:
            job = Job(host_timeout, old.record, old.plan, old.hosts, old.values)
            run = self._add(job, old.events, old.chapters)
            if old.record.outcome:
                self._ended.append(run)
            else:
                for host in old.hosts.values():
                    self._note_grants(job, host)
            run.apply(Recovered(run.timeline.seconds_run, run.timeline.seconds_since_begun))

    def latest_runs(self) -> list[JobRunner]:
        return sorted(self._by_name.values(), key=lambda run: run.job.record.serial)

    def replaced_runs(self) -> list[JobRunner]:
        """Those whose name a later run has taken."""
        return [run for run in self._ended if self._by_name.get(run.job.record.job) is not run]

    def tell_of_trouble(self, why: str) -> None:
        for run in self._by_name.values():
            run.broadcast(StoreTrouble(why))

    def retire(self) -> None:
        """End every run's streams and timers, since we no longer lead."""
        for run in self._by_id.values():
            run.retire()

    def find(self, name: str) -> JobRunner:
        """The latest run of that name, or the run of that id. A namespace may be left out."""
        if run := self._by_name.get(name) or self._by_id.get(name):
            return run
        check_name("the job name", name)
        matches = [full for full, run in self._by_name.items() if _is_short_for(name, run.job)]
        if len(matches) == 1:
            return self._by_name[matches[0]]
        if matches:
            raise UsageError(f"several namespaces have a job {name!r}: {listed(sorted(matches))}.")
        hint = did_you_mean(name, self._by_name, "`coordinator status` lists the jobs.")
        raise NotFound(f"there is no job {name!r}. {hint}")

    def earlier_runs(self, record: Record) -> tuple[str, ...]:
        """The ids of the latest few runs that had this one's name before it, the newest first."""
        ended = (run.job.record for run in reversed(self._ended))
        ids = (r.run_id for r in ended if r.job == record.job and r.serial < record.serial)
        return tuple(islice(ids, _MOST_EARLIER_RUNS))

    def join(self, join: Join) -> tuple[JobRunner, Host]:
        """The run that an agent belongs to, and the host that it is there."""
        if join.run_id:
            if not (run := self._by_id.get(join.run_id)) or run.job.record.job != join.job:
                raise NotFound(f"the coordinator has no record of this run of job {join.job}.")
            if join.known and catch_up.is_behind(run.job, join.known):
                run.apply(Claimed(self._admit(run.job, join), join.known))
            _check_can_join(run.job, join)
            return run, self._admit(run.job, join)

        run = self._by_name.get(join.job)
        if run and run.job.record.outcome:
            if relaunch.is_late(run.job, join, run.timeline.seconds_since_end):
                return run, join.host
        elif run:
            _check_can_join(run.job, join)
            if not relaunch.supersedes(run.job, join):
                return run, self._admit(run.job, join)
            run.apply(StopRequested(why="its agents had gone, and a new job took its name"))

        if len(self._by_id) - len(self._ended) >= MAX_LIVE_JOBS:
            raise UsageError(f"this coordinator has {MAX_LIVE_JOBS} live jobs, which is the limit.")
        self._serial += 1
        run_id = secrets.token_hex(8)
        record = Record(join.job, run_id, self._serial, join.spec, submission=join.submission)
        job = Job(self._host_timeout, record)
        host = self._admit(job, join)
        self._commit_queue.submit(schema.writes(job.record.run_id, job.record))
        return self._add(job, [], []), host

    def _admit(self, job: Job, join: Join) -> Host:
        host = admit(job, join)
        if job.record.outcome or job.is_member(host):
            return host
        place = (job.record.run_id, host.id)
        host = grant(host, lambda accelerator: self._holder(accelerator, unless=place))
        self._note_grants(job, host)
        return host

    def _note_grants(self, job: Job, host: Host) -> None:
        self._granted |= {each.id: (job.record.run_id, host.id) for each in host.accelerators}

    def _holder(self, accelerator: str, unless: tuple[str, str]) -> Holder | None:
        run_id, name = place = self._granted.get(accelerator, unless)
        if place == unless or not (run := self._by_id.get(run_id)) or run.job.record.outcome:
            return None
        host = run.job.hosts.get(name)
        if not host or all(each.id != accelerator for each in host.accelerators):
            return None
        return Holder(run.job.record.job, name, in_contact=name not in run.job.contact.absent)

    def _add(self, job: Job, events: list[Event], chapters: list[Chapter]) -> JobRunner:
        timeline = Timeline(job, chapters, self._hooks)
        run = JobRunner(job, events, timeline, self._commit_queue, self._on_end, self._on_event)
        self._by_id[job.record.run_id] = self._by_name[job.record.job] = run
        self.has_runs.set()
        return run

    def _on_end(self, run: JobRunner) -> None:
        for host in run.job.hosts.values():
            for accelerator in host.accelerators:
                if self._granted.get(accelerator.id) == (run.job.record.run_id, host.id):
                    del self._granted[accelerator.id]
        self._ended.append(run)
        while len(self._ended) > MAX_ENDED_RUNS:
            oldest = self._ended.popleft()
            record = oldest.job.record
            del self._by_id[record.run_id]
            if self._by_name.get(record.job) is oldest:
                del self._by_name[record.job]
            oldest.forget()


def _is_short_for(name: str, job: Job) -> bool:
    submission = job.record.submission
    return submission is not None and job.record.job == f"{name}.{submission.namespace}"


def _check_can_join(job: Job, join: Join) -> None:
    if job.disk.outcome and not job.is_member(join.host):
        raise Unavailable(f"job {job.record.job} is {reason(job)}.")
    if job.catch_up:
        raise Unavailable(f"the coordinator is {reason(job)}.")
