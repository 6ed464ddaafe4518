"""The agents' own messages on one terminal, where each is said once however many say it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from meshcoord_protocol.text import folded

# For other hosts to say the same about themselves, so that one line can name them all.
_GATHER_SECONDS = 0.5
# For this long, the same words from another host are taken for the same news.
_MEMORY_SECONDS = 60.0


@dataclass
class _Message:
    hosts: set[str]
    heard_at: float
    is_routine: bool
    is_said: bool


class MergedMessages:
    def __init__(self, say: Callable[[str, bool], None]) -> None:
        self._say = say
        self._latest: dict[str, _Message] = {}

    @property
    def deadline(self) -> float:
        unsaid = (message.heard_at for message in self._latest.values() if not message.is_said)
        return min(unsaid, default=inf) + _GATHER_SECONDS

    def add(self, now: float, host: str, text: str, is_routine: bool, is_jobs: bool) -> None:
        """One that isn't the job's is about its host, and gets the host's name."""
        if (same := self._latest.get(text)) and not (same.is_said and host in same.hosts):
            same.hosts.add(host)
            return
        if is_jobs:
            self.proceed(now, is_hurried=True)
            self._say(text, is_routine)
        self._latest[text] = _Message({host}, now, is_routine, is_said=is_jobs)

    def proceed(self, now: float, is_hurried: bool = False) -> None:
        for text, message in list(self._latest.items()):
            if not message.is_said and (is_hurried or now >= message.heard_at + _GATHER_SECONDS):
                message.is_said = True
                self._say(f"{folded(message.hosts)}: {text}", message.is_routine)
            if now >= message.heard_at + _MEMORY_SECONDS:
                del self._latest[text]
