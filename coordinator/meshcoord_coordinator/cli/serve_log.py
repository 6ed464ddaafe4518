"""The log of `coordinator serve`, on stderr."""

import logging

from meshcoord_common.cli.background_writer import BackgroundWriter
from meshcoord_common.cli.json_log import json_line
from meshcoord_protocol.text import count, strip_control_characters

# At exit, for a reader that has stalled.
_PATIENCE_SECONDS = 2.0


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = strip_control_characters(super().format(record))
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {message}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return json_line(record.levelname.lower(), super().format(record), **fields)


class _Stderr(logging.Handler):
    """A handler that never blocks: a reader that stalls would otherwise freeze every job."""

    def __init__(self) -> None:
        super().__init__()
        self._writer = BackgroundWriter(2)
        self._writer.limit_patience(_PATIENCE_SECONDS)
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        records = [record]
        if self._dropped:
            lost = (
                f"{count(self._dropped, 'line')} of this log were dropped, as it wasn't being read"
            )
            records.insert(0, logging.makeLogRecord({"msg": lost, "levelname": "WARNING"}))
        text = "".join(f"{self.format(each)}\n" for each in records)
        is_taken = self._writer.write(text.encode(errors="backslashreplace"))
        self._dropped = 0 if is_taken else self._dropped + 1

    def flush(self) -> None:
        self._writer.flush()


def set_up(log_format: str) -> None:
    handler = _Stderr()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("meshcoord_coordinator").setLevel(logging.INFO)
