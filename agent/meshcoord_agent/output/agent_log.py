"""The form of the agent's own messages."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Protocol

import click

from meshcoord_common.cli.json_log import json_line
from meshcoord_protocol.text import strip_control_characters


class LogFunction(Protocol):
    def __call__(self, message: str, is_routine: bool = False) -> None:
        """Tell the user something. Unless it is routine, it counts as a warning."""


class AgentLog:
    def __init__(self, log_format: str, to_launcher: Callable[..., None] | None = None) -> None:
        """`to_launcher` takes the messages of an agent whose user is on another machine."""
        self.to_launcher = to_launcher
        self.is_json = log_format == "json"
        # Nobody reads stderr, so a write would never return.
        self.is_stalled = False
        # What is known so far of the job, the host and the generation.
        self.fields: dict[str, object] = {}

    def stamp(self) -> str:
        """What a line begins with. One that isn't on a terminal may be read the next morning."""
        return "" if self.is_json or os.isatty(2) else time.strftime("%Y-%m-%d %H:%M:%S ")

    def line(self, message: str, is_routine: bool = False) -> str:
        if not self.is_json:
            return f"{self.stamp()}meshrun: {strip_control_characters(message)}"
        return json_line("info" if is_routine else "warning", message, **self.fields)

    def say(self, message: str, is_routine: bool = False) -> None:
        """Write a message straight to stderr, for when there is no Console."""
        if self.to_launcher:
            self.to_launcher("message", text=message, is_routine=is_routine, is_jobs=False)
        elif not self.is_stalled:
            click.echo(self.line(message, is_routine), err=True)
