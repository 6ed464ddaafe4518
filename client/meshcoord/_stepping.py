"""`step()` and `should_stop`: the worker's side of the step memory."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from meshcoord._agent_link import AgentLink
from meshcoord_hooks import sigterm, step_memory, steps
from meshcoord_hooks.step_memory import CALLS, ORDER, STEP, StepMemory, size_for
from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.worker import Signalled

# Our agent lets go well before this, unless it has frozen.
_LONGEST_HOLD = 60.0
# For a script that reads should_stop only now and then, and has yet to do so.
_UNREAD_STOP_SECONDS = 2.0


class Stepper:
    def __init__(self, agent: AgentLink | None, world_size: int) -> None:
        shared = agent.step_memory() if agent else StepMemory(bytearray(size_for(workers=1)))
        self._orders, self._row = shared.agent, shared.worker(agent.local_rank if agent else 0)
        self._agent = agent
        # With no agent, ranks have no way to agree on a step.
        self._can_stop = bool(agent) or world_size == 1
        self._is_new = True
        # As `should_stop`, but reading it doesn't tell the agent that the script knows.
        self.is_stopping = False
        self._has_been_asked = False
        self._got_sigterm = False
        self._scripts_handler: Any = None
        self._pid = os.getpid()
        self._gave_up_holding = False
        self._emulate_after = 0.0

    def step(self, step: int | None) -> None:
        row = self._row
        calls, previous = row[CALLS] + 1, row[STEP]
        try:
            row[STEP] = calls + steps.restored_offset if step is None else step
        except (TypeError, ValueError):
            raise UsageError(f"step() takes a whole number, not {step!r}.") from None
        if calls == 1:
            row[step_memory.FIRST_STEP] = previous = row[STEP]
        if step is None or not 0 <= row[STEP] - previous <= 1:
            row[step_memory.IRREGULAR] = True
        step_memory.note_written(row)
        row[CALLS] = calls
        if self._is_new:
            self._begin()
            if step is not None:
                steps.note_start(is_resumed=row[STEP] > 1)
        if self._orders[ORDER]:
            self._apply_stop_order(calls)

    @property
    def should_stop(self) -> bool:
        self._has_been_asked = True
        if self.is_stopping:
            self._row[step_memory.SAW_STOP] = True
        return self.is_stopping

    def promise_to_stop(self) -> None:
        """Say that we heed `should_stop`. If a stop is on its way, we get the time to save."""
        self._has_been_asked = True
        if self._orders[ORDER]:
            self._row[step_memory.SAW_STOP] = True

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Tell the agent that we will exit by ourselves, and need no signal.

        Another rank's call of restart() may halt this host before our own call has been heard.
        """
        self._row[step_memory.LEAVING] = True
        try:
            yield
        except BaseException:
            self._row[step_memory.LEAVING] = False
            raise

    def close(self) -> None:
        self._row[step_memory.STEPPING] = self._is_new = False
        if self._note_handler in sigterm.observers:
            sigterm.observers.remove(self._note_handler)
        # The script may save after this, and a scheduler may signal it again meanwhile.
        if not self.is_stopping:
            self.give_sigterm_back()

    def _begin(self) -> None:
        self._is_new, self._row[step_memory.STEPPING] = False, True
        if self._can_stop and threading.current_thread() is threading.main_thread():
            self._scripts_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
            # A process pool ends its children with SIGTERM.
            os.register_at_fork(after_in_child=self.give_sigterm_back)
        else:
            self._scripts_handler = signal.getsignal(signal.SIGTERM)
        self._note_handler(self._scripts_handler)
        sigterm.observers.append(self._note_handler)
        # It runs before the runtime's own handler, in which JAX waits for every rank.
        atexit.register(self._note_exit)

    def _note_exit(self) -> None:
        if os.getpid() == self._pid:
            self._row[step_memory.EXITING] = True

    def _note_handler(self, handler: object) -> None:
        """Tell the agent whether the script handles SIGTERM. If not, it may as well be killed."""
        if handler == self._on_sigterm:
            handler = self._scripts_handler
        if os.getpid() == self._pid:  # A fork, such as a data loader's, has handlers of its own.
            self._row[step_memory.HANDLES_SIGTERM] = callable(handler)

    def _apply_stop_order(self, calls: int) -> None:
        deadline = time.monotonic() + _LONGEST_HOLD
        while (stop_at := self._orders[ORDER]) == step_memory.HELD and not self._gave_up_holding:
            self._gave_up_holding = time.monotonic() > deadline
            time.sleep(0.001)
        if not 0 < stop_at <= calls:
            return
        is_news, self.is_stopping = not self.is_stopping, True
        if is_news:
            self._emulate_after = time.monotonic() + _UNREAD_STOP_SECONDS
        if not self._has_been_asked:
            self._emulate_sigterm(is_news, is_overdue=calls > stop_at + 1)

    def _emulate_sigterm(self, is_news: bool, is_overdue: bool) -> None:
        """Do what SIGTERM would have done, for a script that has never looked at should_stop."""
        handler = signal.getsignal(signal.SIGTERM)
        handler = self._scripts_handler if handler == self._on_sigterm else handler
        if is_news and callable(handler) and not self._got_sigterm:
            self._row[step_memory.SAW_STOP] = True
            handler(signal.SIGTERM, None)
        elif handler is signal.SIG_DFL and is_overdue and time.monotonic() > self._emulate_after:
            self.give_sigterm_back()
            os.kill(os.getpid(), signal.SIGTERM)

    def _on_sigterm(self, signum: int, frame: FrameType | None) -> None:
        self._got_sigterm = True
        if self._agent:
            with contextlib.suppress(Unavailable):
                self._agent.ask(Signalled())
        elif self._has_been_asked or self._scripts_handler is not signal.SIG_DFL:
            self._orders[ORDER] = 1
        else:
            # No agent would ever end a script that pays no heed.
            self.give_sigterm_back()
            signal.raise_signal(signum)
        if callable(self._scripts_handler):
            self._scripts_handler(signum, frame)

    def give_sigterm_back(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            with contextlib.suppress(ValueError):  # Only the main thread may.
                signal.signal(signal.SIGTERM, self._scripts_handler or signal.SIG_DFL)
