"""Notice of each SIGTERM handler that the script installs. Python has no hook for that."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import signal
from collections.abc import Callable


class SigtermWatch:
    """A wrapper of the private function that `signal.signal` calls, however that was imported."""

    def __init__(self, on_install: Callable[[object], None]) -> None:
        self._on_install = on_install
        self._pid = os.getpid()
        self._wrapped = _signal.signal
        _signal.signal = self._install

    def close(self) -> None:
        if _signal.signal == self._install:
            _signal.signal = self._wrapped

    def _install(self, signum: int, handler: object) -> object:
        previous = self._wrapped(signum, handler)
        # A forked child, such as a data loader's, has handlers of its own.
        if signum == signal.SIGTERM and os.getpid() == self._pid:
            self._on_install(handler)
        return previous
