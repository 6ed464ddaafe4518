"""The agent's buffers that this worker has mapped, and perhaps pinned for a GPU's copies."""

from __future__ import annotations

import contextlib
import mmap
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from meshcoord._agent_link import AgentLink
from meshcoord_hooks.torch import captures
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.memory import huge_pages
from meshcoord_protocol.snapshots import Pinned, Reserved

_CAPTURE_POLL_SECONDS = 0.1


@dataclass
class Mapping:
    view: memoryview
    # One of these is set by a library that has tried to pin it.
    unpin: Callable[[], object] | None = None
    why_unpinned: str = ""


class Mappings:
    """The kernel can't take pinned memory back, so a thread unpins what the agent has given up."""

    def __init__(self, agent: AgentLink, warn: Callable[[str], None]) -> None:
        self._agent, self._warn = agent, warn
        # By the buffer's number.
        self._mapped: dict[int, Mapping] = {}
        self._lock = threading.RLock()
        self._watcher: threading.Thread | None = None
        self._has_warned = False

    def add(self, number: int, fd: int) -> None:
        if number not in self._mapped:
            view = huge_pages.map_file(fd, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            with self._lock:
                self._mapped[number] = Mapping(view)

    @contextlib.contextmanager
    def writing(self, number: int) -> Iterator[Mapping | None]:
        with self._lock:
            pinned = self._pinned()
            yield (mapping := self._mapped.get(number))
            if self._pinned() != pinned:
                self._watcher = threading.Thread(target=self._watch, name="meshcoord pins")
                self._watcher.daemon = True
                self._watcher.start()
        if mapping and mapping.why_unpinned and not self._has_warned:
            self._has_warned = True
            self._warn(
                f"can't pin the memory for snapshots ({mapping.why_unpinned}), so copying from the "
                "GPU is several times slower. Training goes on."
            )

    def keep_only(self, numbers: Collection[int]) -> None:
        with self._lock:
            self._release(self._mapped.keys() - set(numbers))

    def close(self) -> None:
        self.keep_only(())
        if self._watcher:
            self._watcher = None
            with contextlib.suppress(Unavailable, OSError), self._agent.send(Pinned(()), 1.0):
                pass

    def _pinned(self) -> tuple[int, ...]:
        with self._lock:
            return tuple(number for number, mapping in self._mapped.items() if mapping.unpin)

    def _release(self, numbers: Collection[int]) -> None:
        with self._lock:
            for mapping in (self._mapped.pop(number, None) for number in numbers):
                if mapping and mapping.unpin:
                    mapping.unpin()

    def _watch(self) -> None:
        """Each request also tells the agent that what it doesn't list has been unpinned."""
        with contextlib.suppress(Unavailable, OSError):
            while self._watcher is threading.current_thread():
                reply = self._agent.ask(Pinned(pinned := self._pinned()))
                if not pinned or not isinstance(reply, Reserved):
                    return
                self._release_between_captures(set(pinned) - set(reply.buffers))

    def _release_between_captures(self, numbers: Collection[int]) -> None:
        while True:
            with captures.HeldOff() as is_safe:
                if is_safe:
                    return self._release(numbers)
            time.sleep(_CAPTURE_POLL_SECONDS)
