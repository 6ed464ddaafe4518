"""Lets an unmodified JAX script join its job, and exit when it fails."""

import atexit
import os
import sys
import threading

from meshcoord_hooks import ending, link
from meshcoord_hooks.features import JAX_EXIT, JAX_START
from meshcoord_hooks.hints import Any

RUNTIME_IS_DEFAULT = "MESHCOORD_AGENT_RUNTIME_IS_DEFAULT"
RUNTIME_HINT = (
    "We couldn't see which framework it uses, and took torch. For JAX, give --runtime jax."
)
_EXPLAIN_AFTER_SECONDS = 15


def warn_if_unexpected(jax: Any) -> None:
    """Started as a torch job, each of its workers would run alone, or fail to find the others."""
    is_unexpected = RUNTIME_IS_DEFAULT in os.environ and "torch" not in sys.modules
    if is_unexpected and os.environ.get("LOCAL_RANK") == "0":
        print(f"meshrun: warning: the script imports jax. {RUNTIME_HINT}", file=sys.stderr)


def wrap_initialize(jax: Any) -> None:
    """No variable can tell it the count of processes and its own number, so the client does."""
    usual = jax.distributed.initialize

    def initialize(*arguments: object, **options: object) -> object:
        start = usual
        if link.find_agent():
            with JAX_START:
                from meshcoord._runtimes.jax.distributed import initialize as start
        return start(*arguments, **options)

    JAX_START.replace(jax.distributed, "initialize", initialize)


def exit_at_once(jax: Any) -> None:
    """JAX's shutdown waits five minutes for peers that know nothing of our failure."""
    clean_up, usual = jax._src.api.clean_up, jax.distributed.shutdown

    def shutdown(*arguments: object, **options: object) -> object:
        return None if ending.is_failing() else usual(*arguments, **options)

    def clean_up_unless_failed() -> None:
        if not ending.exit_code:
            _explain_a_long_wait()
            clean_up()

    JAX_EXIT.replace(jax.distributed, "shutdown", shutdown)
    atexit.unregister(clean_up)
    atexit.register(clean_up_unless_failed)
    ending.has_peers = ending.must_skip_finalizing = True


def _explain_a_long_wait() -> None:
    import contextlib

    message = (
        f"meshcoord: rank {os.environ.get('RANK', 0)} has finished, and JAX holds it until all "
        "have. If the others are in a collective, they are waiting for it too."
    )
    timer = threading.Timer(_EXPLAIN_AFTER_SECONDS, print, [message], {"file": sys.stderr})
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # Some Pythons start no thread this late.
        timer.start()
