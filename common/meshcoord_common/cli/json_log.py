"""The lines of `--log-format json`, which both daemons write alike."""

from __future__ import annotations

import json
from datetime import datetime, timezone


def json_line(level: str, message: str, **fields: object) -> str:
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": level, "message": message, **fields})
