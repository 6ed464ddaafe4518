"""Tells the agent that an exception which left a session has gone on to end the script.

The agent's own hook does that sooner, but a wrapper that replaces PYTHONPATH leaves the hook out.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys

from meshcoord._agent_link import AgentLink
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.worker import Raised

# The exception itself carries the mark, since holding it would keep its frames' tensors alive.
_MARK = "_left_meshcoord_session_in"


def watch(error: Exception) -> None:
    vars(error)[_MARK] = os.getpid()


# Registered on import, so that it runs after the script's own exit handlers.
@atexit.register
def _report() -> None:
    error = getattr(sys, "last_value", None)
    if error is not None and vars(error).get(_MARK) == os.getpid() and (agent := AgentLink.find()):
        with contextlib.suppress(Unavailable):
            agent.ask(Raised.of(error, is_uncaught=True))
