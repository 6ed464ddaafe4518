"""What one coordinator has seen of the hosts' streams. `absence` decides what follows from it."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import takewhile


@dataclass
class Contact:
    # Since when each host whose stream is broken has been out of contact.
    absent: dict[str, float] = field(default_factory=dict)
    # For those that still have some of their --host-timeout: when it ends, soonest first.
    due: OrderedDict[str, float] = field(default_factory=OrderedDict)
    # Those whose stream was closed from the other end, and didn't just fall silent.
    hung_up: set[str] = field(default_factory=set)
    # Those that have stopped answering, with no sign since that the fault was in a shared link.
    silent: set[str] = field(default_factory=set)
    # Those that reach us through a proxy, which may be what has hung up.
    proxied: set[str] = field(default_factory=set)
    # When to give up on the hosts that are kept past their --host-timeout.
    give_up_at: float | None = None
    # Until when a failure waits for the proxied hosts that have hung up.
    redials_end: float | None = None
    # Who last claimed each --node-rank. They may have gone since.
    node_ranks: dict[int, str] = field(default_factory=dict)

    @property
    def deadline(self) -> float | None:
        times = (next(iter(self.due.values()), None), self.give_up_at, self.redials_end)
        return min((each for each in times if each is not None), default=None)

    @property
    def overdue(self) -> list[str]:
        """The absent hosts whose --host-timeout has passed."""
        if len(self.absent) == len(self.due):
            return []
        return [host for host in self.absent if host not in self.due]

    def has_died(self, host: str) -> bool:
        """Whether its agent is likely dead, since nothing else could have closed its stream."""
        return host in self.hung_up and host not in self.proxied

    def expect(self, host: str, since: float, until: float) -> None:
        self.absent[host] = since
        later = list(takewhile(lambda other: self.due[other] > until, reversed(self.due)))
        self.due[host] = until
        for other in reversed(later):
            self.due.move_to_end(other)

    def expect_all(self, until: float) -> None:
        self.due = OrderedDict.fromkeys(self.absent, until)
        self.silent.clear()

    def pass_time(self, now: float) -> None:
        while self.due and next(iter(self.due.values())) <= now:
            self.due.popitem(last=False)
        if self.redials_end is not None and self.redials_end <= now:
            self.redials_end = None

    def forget(self, host: str) -> None:
        """Stop waiting for a host that is back, or gone."""
        self.absent.pop(host, None)
        self.due.pop(host, None)
        self.hung_up.discard(host)
        self.silent.discard(host)
        self.proxied.discard(host)
