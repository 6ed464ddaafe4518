"""The form of the agent's own messages."""

from __future__ import annotations

from meshcoord_protocol.logformat import json_line
from meshcoord_protocol.wording import harmless

_BAD_NEWS = ("warning: ", "generation ", "can't ")


class Voice:
    def __init__(self, log_format: str) -> None:
        self.is_json = log_format == "json"
        # What is known so far of the job, the host and the generation.
        self.fields: dict[str, object] = {}

    def line(self, message: str) -> str:
        if not self.is_json:
            return f"meshrun: {harmless(message)}"
        level = "warning" if message.startswith(_BAD_NEWS) else "info"
        return json_line(level, message, **self.fields)
