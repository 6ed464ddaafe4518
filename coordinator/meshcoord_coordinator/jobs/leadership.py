"""Leading whenever the store lets us, and standing by for the rest of the time."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from meshcoord_common.condition import Condition
from meshcoord_common.rpc.credentials import HOW_TO_SHARE
from meshcoord_common.rpc.transport import NotLeader
from meshcoord_coordinator.jobs.announcer import OnEvent
from meshcoord_coordinator.jobs.commit_queue import CommitQueue
from meshcoord_coordinator.jobs.metrics_hooks import MetricsHooks
from meshcoord_coordinator.jobs.registry import Registry
from meshcoord_coordinator.jobs.runner import JobRunner
from meshcoord_coordinator.stores.interface import (
    ElectionState,
    FencingToken,
    LeadershipLost,
    Store,
)
from meshcoord_coordinator.stores.schema import begin_term, term_writes
from meshcoord_coordinator.views.status import host_views
from meshcoord_protocol.address import Address
from meshcoord_protocol.agent import Leader, LocateRequest
from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.operator import JobStatus

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_COMMIT_SECONDS = _PATIENT_SECONDS = 3.0


@dataclass
class Term:
    number: int
    registry: Registry
    commits: CommitQueue


class Leadership:
    def __init__(
        self,
        store: Store,
        host_timeout: float,
        token: str | None,
        hooks: MetricsHooks,
        on_event: OnEvent | None = None,
    ) -> None:
        self._on_event = on_event
        self.term: Term | None = None
        # Why the store can't be used now.
        self.trouble = ""
        self.has_reached_store = False
        self.state = Condition()
        self._store = store
        self._hooks = hooks
        self._host_timeout = host_timeout
        self._election_state = ElectionState()
        # Enough to tell two tokens apart, and too little to help guess one.
        self._token_mark = hashlib.sha256((token or "").encode()).hexdigest()[:4]
        self._takeover_trouble = ""

    @property
    def is_settled(self) -> bool:
        """Whether we lead, or know why we don't."""
        return bool(self.term or self._election_state.leader or self.trouble)

    @property
    def is_in_doubt(self) -> bool:
        """Another coordinator may have taken over without our knowing."""
        return bool(self._election_state.trouble)

    @property
    def is_ready(self) -> bool:
        return bool(self.term) and not self.is_in_doubt

    def current(self) -> Term:
        if self.term:
            return self.term
        leader = None
        with contextlib.suppress(UsageError):
            leader = Address.parse(self._election_state.leader.partition(" ")[0])
        why = self.trouble or (f"{leader} leads" if leader else "no other leads yet")
        raise NotLeader(f"stands by: {why}.", leader)

    def check_same_token(self) -> None:
        """Otherwise we would look like a follower, and on the day turn every agent away."""
        leader, _, mark = self._election_state.leader.partition(" ")
        if leader and mark != self._token_mark:
            raise UsageError(
                f"the coordinator at {leader} leads with another token.\n{HOW_TO_SHARE}"
            )

    def check_can_decide(self) -> None:
        if self.trouble:
            raise Unavailable(f"the coordinator {self.trouble}.")

    async def locate(self, request: LocateRequest) -> Leader:
        """Raises NotLeader on a follower."""
        await self.state.until(
            lambda: self.term and self.term.number >= request.least_term,
            _PATIENT_SECONDS if request.patient else 0,
        )
        await self._move_past(request.known_term)
        return Leader(self.current().number, self.is_in_doubt)

    async def _move_past(self, known_term: int) -> None:
        """Take a later term than one that an agent has heard from, if we really lead.

        A store that was restored from a backup has lost terms. A leader that has been replaced
        looks the same from here, but its commit fails.
        """
        term = self.current()
        if known_term <= term.number:
            return

        def on_commit() -> None:
            if known_term >= term.number:
                log.warning("an agent has heard from term %d, so the store is old", known_term)
                term.number = known_term + 1

        self.check_can_decide()
        term.commits.submit(term_writes(known_term + 1), on_commit)
        await term.commits.caught_up(_COMMIT_SECONDS)

    def summary(self, run: JobRunner) -> JobStatus:
        status = run.summary()
        if self.trouble and not status.phase.is_final:
            frozen = f"the coordinator {self.trouble}. Workers go on, but nothing new is decided"
            return replace(status, reason=frozen)
        return status

    def status(self, run: JobRunner, with_ranks: bool) -> JobStatus:
        return replace(
            self.summary(run),
            hosts=tuple(host_views(run.job, with_ranks)),
            generations=tuple(replace(c, verdict=None, log=None) for c in run.timeline.chapters),
            earlier_runs=self.current().registry.earlier_runs(run.job.record),
        )

    async def run(self, address: Address) -> NoReturn:
        """Lead whenever we can. Raises UsageError if the store turns out to be unreadable."""
        self._store.campaign(f"{address} {self._token_mark}", self._on_election)
        while True:
            await self.state.until(lambda: self._election_state.fencing_token)
            fencing_token = self._election_state.fencing_token
            assert fencing_token is not None
            try:
                await self._lead(fencing_token)
            except LeadershipLost:
                log.warning("another coordinator may have taken over, so we stand by")
                await self.state.until(self._fencing_token_is_not(fencing_token), _RETRY_SECONDS)
            except Unavailable as error:
                self._takeover_trouble = str(error)
                self._review()
                await asyncio.sleep(_RETRY_SECONDS)

    def _fencing_token_is_not(self, fencing_token: FencingToken) -> Callable[[], bool]:
        return lambda: self._election_state.fencing_token != fencing_token

    async def _lead(self, fencing_token: FencingToken) -> NoReturn:
        number, stored = await begin_term(self._store, fencing_token)
        commits = CommitQueue(self._store, fencing_token, self._review, self._hooks)
        registry = Registry(commits, stored, self._host_timeout, self._hooks, self._on_event)
        self.term = term = Term(number, registry, commits)
        del stored  # It would keep every run of the last term alive.
        self._takeover_trouble = ""
        log.info("leading, in term %d", number)
        self._review()
        committing = asyncio.create_task(commits.run())
        committing.add_done_callback(lambda _: self.state.changed())
        try:
            await self.state.until(
                lambda: committing.done() or self._election_state.fencing_token != fencing_token
            )
            if committing.done():
                committing.result()
            raise LeadershipLost
        finally:
            committing.cancel()
            self.term = None
            term.registry.retire()
            self._review()

    def _on_election(self, election: ElectionState) -> None:
        has_new_leader = election.leader not in ("", self._election_state.leader)
        self._election_state = election
        if has_new_leader:
            log.info("standing by, as %s leads", election.leader.partition(" ")[0])
        if election.fencing_token is None:
            self._takeover_trouble = ""
        self._review()

    def _review(self) -> None:
        ours = self.term.commits.trouble if self.term else self._takeover_trouble
        trouble = self._election_state.trouble or ours
        if trouble and not self.trouble:
            effect = "Workers go on, but nothing new is decided" if self.term else "We can't lead"
            log.error("%s. %s until we can, and we keep trying.", trouble, effect)
        elif self.trouble and not trouble:
            log.warning("%s can be used again", self._store)
        if self.term and bool(trouble) != bool(self.trouble):
            self.term.registry.tell_of_trouble(trouble)
        self.trouble = trouble
        self.has_reached_store |= self.is_settled and not trouble
        self.state.changed()
