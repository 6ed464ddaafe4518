"""Many streams of bytes made into one, line by line, without making anyone wait for a newline.

An unfinished line is shown at once, since it may be a prompt or a progress bar. Other writers
are then held back until the line ends or they have waited too long.
"""

from __future__ import annotations

from collections.abc import Hashable

_PATIENCE = 1.0
# A progress bar never ends its line, and loses nothing by being cut off: it will draw itself again.
_PATIENCE_WITH_BARS = 0.05
_MOST_HELD_BYTES = 2**26


class LineMerger:
    def __init__(self) -> None:
        self._held: dict[Hashable, bytearray] = {}
        self._closed: set[Hashable] = set()
        self._current_writer: Hashable | None = None
        self._is_drawing_bar = False
        self._held_since: float | None = None

    @property
    def deadline(self) -> float | None:
        """When `take` will have more to give, even if nothing is fed."""
        if self._held_since is None:
            return None
        return self._held_since + (_PATIENCE_WITH_BARS if self._is_drawing_bar else _PATIENCE)

    def feed(self, writer: Hashable, data: bytes) -> None:
        if data:
            self._held.setdefault(writer, bytearray()).extend(data)

    def close(self, writer: Hashable) -> None:
        """The writer will never finish its line, so no one need wait for that."""
        self._closed.add(writer)

    def take(self, now: float) -> bytes:
        """What can be written now."""
        out = bytearray()
        if self._current_writer in self._held:
            self._continue_line(out)
        while self._held and (self._current_writer is None or self._out_of_patience(now)):
            if self._current_writer is not None and not self._next_draws_over_it():
                out += b"\n"
            self._current_writer = self._held_since = None
            for writer in list(self._held):
                out += self._pop_lines(writer)
            if self._held:
                self._current_writer = next(iter(self._held))
                self._continue_line(out)
        self._closed &= {self._current_writer, *self._held}
        return bytes(out)

    def _continue_line(self, out: bytearray) -> None:
        if lines := self._pop_lines(self._current_writer):
            out += lines
            # The start of its next line goes to the back of the queue.
            if self._current_writer in self._held:
                self._held[self._current_writer] = self._held.pop(self._current_writer)
            self._current_writer = self._held_since = None
        else:
            part = self._held.pop(self._current_writer)
            self._is_drawing_bar = _is_bar(part)
            out += part

    def _pop_lines(self, writer: Hashable) -> bytearray:
        held = self._held[writer]
        end = held.rfind(b"\n") + 1
        lines = held[:end]
        del held[:end]
        if not held:
            del self._held[writer]
        return lines

    def _out_of_patience(self, now: float) -> bool:
        if self._held_since is None:
            self._held_since = now
        assert self.deadline is not None
        too_much = sum(map(len, self._held.values())) > _MOST_HELD_BYTES
        return self._current_writer in self._closed or now >= self.deadline or too_much

    def _next_draws_over_it(self) -> bool:
        """Several workers' bars share one line, as they would on a terminal that they all had."""
        if not self._is_drawing_bar or self._current_writer in self._closed:
            return False
        return all(held.startswith(b"\r") and b"\n" not in held for held in self._held.values())


def _is_bar(part: bytearray) -> bool:
    return part.startswith(b"\r") or part.endswith(b"\r")
