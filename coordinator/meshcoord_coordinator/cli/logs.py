"""The log of `coordinator serve`, on stderr."""

import logging

from meshcoord_common.cli.json_log import json_line
from meshcoord_protocol.text import strip_control_characters


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = strip_control_characters(super().format(record))
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {message}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return json_line(record.levelname.lower(), super().format(record), **fields)


def set_up(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("meshcoord_coordinator").setLevel(logging.INFO)
