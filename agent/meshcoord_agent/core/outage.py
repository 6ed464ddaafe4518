"""How long an agent goes on without a coordinator, and what it says meanwhile."""

from __future__ import annotations

from meshcoord_agent.core.reaction import NEVER, Reaction
from meshcoord_agent.core.settings import Settings
from meshcoord_protocol.errors import Error, NotFound, NotYet, Unauthenticated, Unavailable

# For a token that the coordinator has just made to show up in a shared home directory.
_TOKEN_SECONDS = 3.0
# For a coordinator to come back, when all that we want is to tell it how our workers ended.
_REPORT_SECONDS = 20.0
_REMINDER_SECONDS = 30.0
# A coordinator that welcomes us and then refuses what we say isn't back. This long a stream is.
_PROOF_SECONDS = 2.0


def is_refusal(error: Error) -> bool:
    """Whether one side won't take what the other sends, so that waiting is unlikely to help."""
    return not isinstance(error, Unavailable | Unauthenticated | NotFound)


class Outage:
    """One stretch of time without a stream, from its first error until a Welcome holds."""

    def __init__(self, settings: Settings) -> None:
        # When it is over, if the stream that we have now lasts until then.
        self.deadline = NEVER
        self.began_at = NEVER
        self._join_timeout = settings.spec.join_timeout
        self._advice = settings.if_no_coordinator
        self._began_while_working = False
        self._was_refused = False
        self._needed_since = self._unauthenticated_since = NEVER
        self._said_at: dict[str, float] = {}

    @property
    def was_mentioned(self) -> bool:
        return bool(self._said_at)

    def on_welcome(self, now: float) -> None:
        self.deadline = now + (_PROOF_SECONDS if self._was_refused else 0)

    def on_error(self, error: Error, now: float) -> None:
        self.began_at = min(self.began_at, now)
        self.deadline, self._was_refused = NEVER, is_refusal(error)

    def while_working(self, reaction: Reaction, error: Error) -> None:
        """Workers don't need a coordinator, so no error ends them."""
        self._began_while_working = True
        self._remind(reaction, error, "The workers go on, and we keep trying.")

    def after_working(self, reaction: Reaction, error: Error, may_restart: bool) -> bool:
        """Whether it is still worth waiting, now that the workers have ended."""
        limit = self._join_timeout
        if is_refusal(error) or (self._began_while_working and not may_restart):
            limit = min(limit, _REPORT_SECONDS)
        if isinstance(error, NotFound) or self._waited(reaction.now) >= limit:
            return False
        self._remind(reaction, error, f"The workers have ended; waiting up to {limit:g} s for it.")
        return True

    def before_working(self, reaction: Reaction, error: Error, has_token: bool) -> Error | None:
        """The error with which to give up, or None while it is worth waiting."""
        now, limit = reaction.now, self._join_timeout
        if is_refusal(error):
            return error
        if isinstance(error, Unauthenticated):
            self._unauthenticated_since = min(self._unauthenticated_since, now)
            token_is_late = now - self._unauthenticated_since >= _TOKEN_SECONDS
            return error if has_token or token_is_late else None
        if self._waited(now) >= limit:
            advice = self._advice or (
                "Start one with `coordinator serve`, check --coordinator, or raise --join-timeout."
            )
            advice = "--join-timeout would wait longer." if isinstance(error, NotYet) else advice
            return Unavailable(f"{error}\nGave up after {limit:g} s. {advice}")
        advice = self._advice if self._waited(now) >= _REMINDER_SECONDS else ""
        self._remind(reaction, error, f"Waiting up to {limit:g} s for it.", advice)
        return None

    def _waited(self, now: float) -> float:
        self._needed_since = min(self._needed_since, now)
        return now - self._needed_since

    def _remind(self, reaction: Reaction, error: Error, consequence: str, advice: str = "") -> None:
        message = f"{error} {consequence}"
        if reaction.now - self._said_at.get(message, -NEVER) >= _REMINDER_SECONDS:
            self._said_at[message] = reaction.now
            reaction.say(f"{message} {advice}".rstrip())
