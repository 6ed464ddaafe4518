"""One line on the console in place of victims' tracebacks, and of those that several ranks repeat.

Only a traceback's own lines are left out. Log files and `coordinator logs` are fed before this.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from meshcoord_agent.core.diagnosis import places
from meshcoord_agent.core.diagnosis.exits import diagnose
from meshcoord_protocol.text import folded, named_ranks

# torch's and --tee's prefixes, and Python's colours.
_DECORATION = re.compile(rb"^(?:\[\w+\]: ?)+|\x1b\[[0-9;]*m")
_TORCHS_PREFIX = re.compile(rb"(?:\[\w+\]:)?\[rank\d+\]:")
_HEADING = b"Traceback (most recent call last):"
_START = re.compile(rb"^(?:\[\w+\]: ?)*" + re.escape(_HEADING) + rb"\n", re.MULTILINE)
_LINKS = (b"The above exception was the direct", b"During handling of the above exception")
# A traceback, up to the end of what torch and NCCL put into its message.
_RUNTIMES_ERROR = re.compile(
    rb"(?: .*\n)*.*\n(?:nccl\w+Error: .*\n|Last error:\n.*\n|Exception raised .*\n|frame #.*\n)*"
)
# A traceback is held until its writer pauses, and for no longer than this.
_PAUSE_SECONDS, _LONGEST_HOLD, _MOST_BYTES = 0.1, 1.0, 2**18
# For more ranks to join a line, and for a traceback to count as one that has just been shown.
_GATHERING_SECONDS, _REPEAT_SECONDS = 0.5, 10.0

# A rank, or a host's name.
Label = int | str


@dataclass
class _Held:
    since: float
    latest: float
    data: bytearray = field(default_factory=bytearray)

    @property
    def deadline(self) -> float:
        is_full = len(self.data) > _MOST_BYTES
        return (
            self.since if is_full else min(self.since + _LONGEST_HOLD, self.latest + _PAUSE_SECONDS)
        )


class TracebackFolder:
    def __init__(self, as_line: Callable[[str], bytes]) -> None:
        """`as_line` puts a message of ours into the console's form."""
        self._as_line = as_line
        self._held: dict[tuple[Hashable, Label], _Held] = {}
        # Who has lately shown each traceback, and when.
        self._shown: dict[bytes, tuple[Label, float]] = {}
        # Whose have been left out, by what is to be said of them.
        self._folded: dict[str, list[Label]] = {}
        self._say_at: float | None = None

    @property
    def deadline(self) -> float | None:
        times = [held.deadline for held in self._held.values()]
        return min([*times, self._say_at] if self._say_at is not None else times, default=None)

    def feed(self, writer: Hashable, label: Label, data: bytes, now: float) -> bytes:
        """The part that can be shown at once."""
        start = 0
        if (writer, label) not in self._held:
            if _HEADING not in data or not (found := _START.search(data)):
                return data
            self._held[writer, label], start = _Held(now, now), found.start()
        held = self._held[writer, label]
        held.data += data[start:]
        held.latest = now
        return data[:start]

    def take(self, now: float, is_urgent: bool = False) -> Iterator[tuple[Hashable, bytes]]:
        """What is to be shown now, and whose it is. With `is_urgent`, all that is held."""
        for (writer, label), held in list(self._held.items()):
            if is_urgent or now >= held.deadline:
                del self._held[writer, label]
                yield writer, self._fold(label, bytes(held.data), now)
        if self._say_at is not None and (is_urgent or now >= self._say_at):
            said, self._folded, self._say_at = self._folded, {}, None
            for what, labels in said.items():
                yield self, self._as_line(f"{_named(labels)}: {what}")

    def _fold(self, label: Label, data: bytes, now: float) -> bytes:
        lines = data.splitlines(keepends=True)
        length = _length_of_traceback(lines)
        if not length:
            return data
        text = b"".join(_DECORATION.sub(b"", line) for line in lines[:length])
        self._shown = {key: it for key, it in self._shown.items() if now < it[1] + _REPEAT_SECONDS}
        how = diagnose(1, text)
        # torch marks an uncaught exception. The script may have handled any other, and go on.
        is_handled = b"torch" in text and not _TORCHS_PREFIX.match(data)
        if how.lost_peer and not (how.hardware or how.timed_out or is_handled):
            frames = places.in_traceback(text.decode(errors="replace"))
            users = [frame for frame in frames if frame.line][-1:]
            at = "".join(f" at {each.file.rpartition('/')[2]}:{each.line}" for each in users)
            what = f"lost a peer{at}"
            # A line of the script's may follow with the same prefix as torch's.
            ending = _RUNTIMES_ERROR.match(text, text.rindex(_HEADING) + len(_HEADING) + 1)
            length = len(text[: ending.end()].splitlines()) if ending else length
        elif self._shown.setdefault(text, (label, now))[0] != label:
            what = f"the same traceback as {_named([self._shown[text][0]])}"
        else:
            return data
        self._folded.setdefault(what, []).append(label)
        self._say_at = self._say_at or now + _GATHERING_SECONDS
        return b"".join(lines[length:])


def _length_of_traceback(lines: list[bytes]) -> int:
    """In lines, up to the last exception of its chain. 0 if it isn't whole."""
    if _TORCHS_PREFIX.match(lines[0]):  # Then so does each of its lines begin.
        marked = (bool(_TORCHS_PREFIX.match(line)) and line.endswith(b"\n") for line in lines)
        return [*marked, False].index(False)
    length, is_in_frames = 0, False
    for number, line in enumerate(lines, start=1):
        plain = _DECORATION.sub(b"", line)
        if plain.startswith(_HEADING):
            is_in_frames = True
        elif is_in_frames and not plain.startswith(b" ") and plain.endswith(b"\n"):
            length, is_in_frames = number, False
        elif not is_in_frames and plain.strip() and not plain.startswith(_LINKS):
            break
    return 0 if is_in_frames else length


def _named(labels: list[Label]) -> str:
    ranks = {label for label in labels if isinstance(label, int)}
    return named_ranks(ranks) if ranks else f"a worker on {folded(set(map(str, labels)))}"
