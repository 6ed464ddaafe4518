"""Leading whenever the store lets us, and standing by for the rest of the time."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from dataclasses import dataclass, replace
from typing import NoReturn

from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.view import summary
from meshcoord_coordinator.journal import Journal
from meshcoord_coordinator.registry import Registry
from meshcoord_coordinator.stores.interface import Deposed, Standing, Store
from meshcoord_coordinator.stores.schema import begin_term
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.operator import JobStatus
from meshcoord_protocol.transport import NotLeader
from meshcoord_protocol.watched import Watched

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Term:
    number: int
    registry: Registry
    journal: Journal


class Leadership:
    def __init__(self, store: Store, host_timeout: float) -> None:
        self.term: Term | None = None
        # Why the store can't be used now.
        self.trouble = ""
        self.state = Watched()
        self._store = store
        self._host_timeout = host_timeout
        self._standing = Standing()
        self._spent: int | None = None
        self._takeover_trouble = ""

    @property
    def is_settled(self) -> bool:
        """We lead, or know why we don't."""
        return bool(self.term or self._standing.leader or self.trouble)

    @property
    def is_in_doubt(self) -> bool:
        """Another coordinator may have taken over without our knowing."""
        return bool(self._standing.trouble)

    def current(self) -> Term:
        if self.term:
            return self.term
        leader = None
        with contextlib.suppress(UsageError):
            leader = Address.parse(self._standing.leader)
        why = self.trouble or (f"{leader} leads" if leader else "no other leads yet")
        raise NotLeader(f"stands by: {why}.", leader)

    def check_can_decide(self) -> None:
        if self.trouble:
            raise Unavailable(f"the coordinator {self.trouble}.")

    def summary(self, job: Job) -> JobStatus:
        status = summary(job)
        if self.trouble and not job.record.outcome:
            frozen = f"the coordinator {self.trouble}. Workers go on, but nothing new is decided"
            return replace(status, reason=frozen)
        return status

    async def run(self, address: Address) -> NoReturn:
        """Raises UsageError if the store turns out to be one that we can't read."""
        self._store.stand(str(address), self._hear)
        while True:
            await self.state.until(lambda: self._standing.mandate not in (None, self._spent))
            mandate = self._standing.mandate
            assert mandate is not None
            try:
                await self._lead(mandate)
            except Deposed:
                log.warning("another coordinator may have taken over, so we stand by")
                self._spent = mandate
            except Unavailable as error:
                self._takeover_trouble = str(error)
                self._review()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _lead(self, mandate: int) -> NoReturn:
        number, stored = await begin_term(self._store, mandate)
        journal = Journal(self._store, mandate, self._review)
        self.term = term = Term(number, Registry(journal, stored, self._host_timeout), journal)
        del stored  # It would keep every run of the last term alive.
        self._takeover_trouble = ""
        log.info("leading, in term %d", number)
        self._review()
        committing = asyncio.create_task(journal.run())
        committing.add_done_callback(lambda _: self.state.changed())
        try:
            await self.state.until(lambda: committing.done() or self._standing.mandate != mandate)
            if committing.done():
                committing.result()
            raise Deposed
        finally:
            committing.cancel()
            self.term = None
            term.registry.retire()
            self._review()

    def _hear(self, standing: Standing) -> None:
        if standing.leader not in ("", self._standing.leader):
            log.info("standing by, as %s leads", standing.leader)
        if standing.mandate is None:
            self._takeover_trouble = ""
        self._standing = standing
        self._review()

    def _review(self) -> None:
        ours = self.term.journal.trouble if self.term else self._takeover_trouble
        trouble = self._standing.trouble or ours
        if trouble and not self.trouble:
            log.error("%s. Workers go on, but nothing new is decided until we can.", trouble)
        elif self.trouble and not trouble:
            log.warning("%s can be used again", self._store)
        if self.term and bool(trouble) != bool(self.trouble):
            self.term.registry.tell_of_trouble(trouble)
        self.trouble = trouble
        self.state.changed()
