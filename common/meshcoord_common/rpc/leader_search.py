"""Which of several coordinators leads, as far as their answers to Locate show.

It has no I/O. The agent and the operator client each make the calls in their own way, to all
candidates at once since a frozen one would keep them waiting, and pass in what comes back.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from meshcoord_common.rpc.transport import NotLeader
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Error, Unavailable, UsageError
from meshcoord_protocol.limits import MAX_COORDINATORS


class Candidates:
    """The coordinators that the user named, and the leaders that followers have named."""

    def __init__(self, named: Sequence[Address]) -> None:
        self._named = named
        self._hints: deque[Address] = deque(maxlen=MAX_COORDINATORS)

    @property
    def addresses(self) -> list[Address]:
        return [*self._named, *self._hints]

    def learn_from(self, error: Error) -> None:
        if isinstance(error, NotLeader) and error.leader and error.leader not in self.addresses:
            self._hints.append(error.leader)


class LeaderSearch:
    """One search. A candidate's latest answer replaces its earlier ones."""

    def __init__(self, candidates: Candidates, least_term: int = 0) -> None:
        self.errors: dict[Address, Error] = {}
        self._candidates = candidates
        self._least_term = least_term
        self._certain: Address | None = None
        # The terms of those that lead, but can't reach their store to be sure of it.
        self._doubtful: dict[Address, int] = {}

    def on_answer(self, address: Address, term: int, in_doubt: bool) -> None:
        if term < self._least_term:
            why = f"is in term {term}, and we have heard from term {self._least_term}"
            self.on_error(address, Unavailable(f"the coordinator at {address} {why}."))
        elif in_doubt:
            self.errors.pop(address, None)
            self._doubtful[address] = term
        else:
            self._certain = address

    def on_error(self, address: Address, error: Error) -> None:
        self._doubtful.pop(address, None)
        self.errors[address] = error
        self._candidates.learn_from(error)

    @property
    def unheard(self) -> list[Address]:
        """The candidates that have neither answered nor failed yet."""
        heard = self.errors.keys() | self._doubtful.keys()
        return [address for address in self._candidates.addresses if address not in heard]

    @property
    def to_ask(self) -> list[Address]:
        """The candidates that are worth a call, or another."""
        return [address for address in self._candidates.addresses if address not in self._doubtful]

    @property
    def leader(self) -> Address | None:
        """One that is certain of its lead. Once all have been heard, the latest that is not."""
        if self._certain or self.unheard:
            return self._certain
        return max(self._doubtful, key=self._doubtful.__getitem__, default=None)

    @property
    def expects_failover(self) -> bool:
        """Whether a follower is there to take over, and nobody has refused us."""
        errors = self.errors.values()
        is_refused = any(isinstance(error, UsageError) for error in errors)
        return not is_refused and any(isinstance(error, NotLeader) for error in errors)

    @property
    def why_none(self) -> Error:
        """The error to show while there is no leader."""
        for error in self.errors.values():
            if isinstance(error, UsageError) or len(self._candidates.addresses) == 1:
                return error
        reasons = "; ".join(str(error).rstrip(".") for error in self.errors.values())
        return Unavailable(f"no coordinator leads: {reasons}.")
