"""Words, counts and lists as they appear in messages."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from enum import Enum
from itertools import groupby, islice
from typing import TypeVar

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_DETAIL_LENGTH

_MOST_LISTED = 8
# Around the last number in a name.
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)")

W = TypeVar("W", bound="TextEnum")


class TextEnum(str, Enum):
    """An enum whose values are the words that users see."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def parse(cls: type[W], text: object) -> W:
        try:
            return cls(text)
        except ValueError:
            words = " or ".join(word.value for word in cls)
            raise UsageError(f"there is no {cls.__name__.lower()} {text!r}. Use {words}.") from None


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def listed(names: Collection[str], separator: str = ", ") -> str:
    """`a, b, c`, cut short so that a message about 16,384 hosts is still one line."""
    shown = separator.join(islice(names, _MOST_LISTED))
    hidden = len(names) - _MOST_LISTED
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def named_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 7`."""
    ordered = sorted(ranks)
    spans = [span for span, _ in _spans(ordered)]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listed(spans)}"


def folded(names: Iterable[str]) -> str:
    """`login, node[001-512,514]`, as Slurm writes it, cut short as `listed` is."""
    families: dict[tuple[str, str, int], list[int]] = defaultdict(list)
    parsed = [(name, _NUMBERED.fullmatch(name)) for name in names]
    padded = {(m[1], m[3], len(m[2])) for _, m in parsed if m and m[2] != str(int(m[2]))}
    for name, match in parsed:
        key = (match[1], match[3], len(match[2])) if match else (name, "", -1)
        if match and key not in padded:
            key = (match[1], match[3], 0)
        families[key].append(int(match[2]) if match else 0)

    shown, room, hidden = [], _MOST_LISTED, len(parsed)
    for (before, after, width), numbers in sorted(families.items()):
        if not (spans := _spans(sorted(numbers), max(width, 0))[:room]):
            break
        text, members = ",".join(span for span, _ in spans), sum(size for _, size in spans)
        if width < 0:  # The name has no number.
            text = ""
        elif members > 1:
            text = f"[{text}]"
        shown.append(before + text + after)
        room, hidden = room - len(spans), hidden - members
    return ", ".join(shown) + (f" and {hidden} more" if hidden else "")


def _spans(ordered: list[int], width: int = 0) -> list[tuple[str, int]]:
    """Each run of numbers as text, with how many it holds."""
    spans = []
    for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        numbers = [number for _, number in run]
        ends = dict.fromkeys(str(end).zfill(width) for end in (numbers[0], numbers[-1]))
        spans.append(("-".join(ends), len(numbers)))
    return spans


def did_you_mean(typed: str, names: Collection[str], otherwise: str) -> str:
    import difflib  # Not at the top, where every worker would pay for it.

    by_spelling = {name.casefold(): name for name in names}
    near = difflib.get_close_matches(typed.casefold(), by_spelling, n=1)
    near = near or sorted((name for name in by_spelling if typed.casefold() in name), key=len)
    return f"Did you mean {by_spelling[near[0]]}?" if near else otherwise


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def byte_size(size: int) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def strip_control_characters(text: str) -> str:
    """Text from other machines must not drive this terminal."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def one_line(text: str) -> str:
    """Text from a worker, made short and safe to show on someone else's terminal."""
    line = strip_control_characters(text[: MAX_DETAIL_LENGTH + 1].replace("\n", " ")).strip()
    return line if len(line) <= MAX_DETAIL_LENGTH else line[: MAX_DETAIL_LENGTH - 3] + "..."


def indented_line(text: str) -> str:
    """`one_line`, for a line of a traceback."""
    return " " * min(len(text) - len(text.lstrip(" ")), 40) + one_line(text)
