"""Words, counts and lists as they appear in messages."""

from collections.abc import Collection, Iterable
from enum import Enum
from itertools import groupby, islice
from typing import TypeVar

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_DETAIL_LENGTH

_MOST_LISTED = 8

W = TypeVar("W", bound="Word")


class Word(str, Enum):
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
    spans = []
    for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listed(spans)}"


def one_line(text: str) -> str:
    """Text from a worker, made short and safe to show on someone else's terminal."""
    line = "".join(c if c.isprintable() else " " for c in text[: MAX_DETAIL_LENGTH + 1]).strip()
    return line if len(line) <= MAX_DETAIL_LENGTH else line[: MAX_DETAIL_LENGTH - 3] + "..."


def indented_line(text: str) -> str:
    """`one_line`, for a line of a traceback."""
    return " " * min(len(text) - len(text.lstrip(" ")), 40) + one_line(text)
