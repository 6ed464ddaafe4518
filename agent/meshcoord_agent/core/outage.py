"""What an agent does while it has no coordinator. Its workers don't need one."""

from __future__ import annotations

import time
from collections.abc import Callable

from meshcoord_protocol.errors import Error, NotFound, Unauthenticated, Unavailable

# For a token that the coordinator has just made to show up in a shared home directory.
_TOKEN_SECONDS = 3.0
# For a coordinator to come back, when all that we want is to tell it how our workers ended.
_REPORT_SECONDS = 20.0
_REMINDER_SECONDS = 30.0


class Outage:
    def __init__(self, join_timeout: float, say: Callable[[str], None]) -> None:
        self._join_timeout = join_timeout
        self._say = say
        self._began_while_working = False
        self._needed_since: float | None = None
        self._refused_since: float | None = None
        self._said_at: dict[str, float] = {}

    @property
    def was_noticed(self) -> bool:
        return bool(self._said_at)

    def while_working(self, error: Error) -> None:
        self._began_while_working = True
        self._remind(error, "The workers go on, and we keep trying.")

    def after_working(self, error: Error, may_restart: bool) -> bool:
        """Whether it is still worth waiting, now that the workers have ended."""
        limit = self._join_timeout
        if self._began_while_working and not may_restart:
            limit = min(limit, _REPORT_SECONDS)
        if isinstance(error, NotFound) or self._waited() >= limit:
            return False
        self._remind(error, f"The workers have ended; waiting up to {limit:g} s for it.")
        return True

    def before_working(self, error: Error, has_token: bool) -> None:
        """Raises if there is no point in waiting."""
        if isinstance(error, Unauthenticated):
            self._refused_since = self._refused_since or time.monotonic()
            if has_token or time.monotonic() - self._refused_since >= _TOKEN_SECONDS:
                raise error
        elif self._waited() >= self._join_timeout:
            raise Unavailable(
                f"{error}\nGave up after {self._join_timeout:g} s. Start one with "
                "`coordinator serve`, check --coordinator, or raise --join-timeout."
            )
        else:
            self._remind(error, f"Waiting up to {self._join_timeout:g} s for it.")

    def _waited(self) -> float:
        self._needed_since = self._needed_since or time.monotonic()
        return time.monotonic() - self._needed_since

    def _remind(self, error: Error, consequence: str) -> None:
        now, news = time.monotonic(), f"{error} {consequence}"
        if news not in self._said_at or now - self._said_at[news] >= _REMINDER_SECONDS:
            self._said_at[news] = now
            self._say(news)
