"""Python's account of an exception and its causes, cut down to a headline and to one screen."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from meshcoord_protocol.failure import is_library_file
from meshcoord_protocol.text import count, listed

MOST_LINES = 42

_HEADING = re.compile(r"(Original |Exception Group )?Traceback \(most recent call last\):")
_PLAIN_HEADING = re.compile(r"(Exception Group )?Traceback \(most recent call last\):")
_FRAME = re.compile(r'  File(?: "(.*)", line |$)')
_CARETS = re.compile(r"\s*[~^]+")
_GROUP_MARGIN = re.compile(r"^ +(\+-[-+ .\d]*$|[|+] ?)", re.MULTILINE)
_PACKAGE = re.compile(r"-packages/(\w+)")
# A first line with one of these endings says little by itself.
_GOES_ON = (":", "sub-exception)", "sub-exceptions)")
# Of a headline, for each exception in it.
_MOST_CHARACTERS = 230


class Link(Enum):
    """How an exception is related to the one that is printed before it."""

    NONE = auto()
    CAUSED_BY = auto()
    WHILE_HANDLING = auto()
    # It is quoted in that one's message, as a data loader's or another rank's exception is.
    QUOTED = auto()


_SEPARATORS = {
    "The above exception was the direct cause of the following exception:": Link.CAUSED_BY,
    "During handling of the above exception, another exception occurred:": Link.WHILE_HANDLING,
}


class _Frame(NamedTuple):
    file: str
    lines: list[str]


@dataclass(eq=False)
class Section:
    """One exception of a chain."""

    link: Link
    heading: list[str] = field(default_factory=list)
    frames: list[_Frame] = field(default_factory=list)
    message: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        first, *rest = self.message or [""]
        first = first.rstrip()
        return f"{first} {rest[0].strip()}" if rest and first.endswith(_GOES_ON) else first


class _Limits(NamedTuple):
    """How many of each are shown of one exception, and how many exceptions."""

    library_frames: int
    users_frames: int
    message_lines: int
    sections: int


_EVER_SHORTER = (
    _Limits(MOST_LINES, MOST_LINES, MOST_LINES, MOST_LINES),
    _Limits(1, MOST_LINES, 12, MOST_LINES),
    _Limits(1, 8, 8, 4),
    _Limits(1, 3, 4, 3),
    _Limits(1, 2, 3, 2),
)


@lru_cache(maxsize=8)
def parse(text: str) -> Sequence[Section]:
    """The exceptions of one chain, in the order in which Python prints them."""
    sections = [Section(Link.NONE)]
    for line in _without_margins(text).splitlines():
        last = sections[-1]
        if not line.strip():
            continue
        if line in _SEPARATORS:
            sections.append(Section(_SEPARATORS[line], [line]))
        elif _HEADING.match(line) and (last.message or last.frames):
            sections.append(Section(Link.QUOTED, [line]))
        elif _HEADING.match(line):
            last.heading.append(line)
        elif not last.message and (frame := _FRAME.match(line)):
            last.frames.append(_Frame(frame[1] or "", [line]))
        elif last.message or not (last.frames and line.startswith(" ")):
            last.message.append(line)
        elif not _CARETS.fullmatch(line):
            last.frames[-1].lines.append(line)
    return sections


def last_chain(output: str) -> str:
    """A process's output, from where its last chain of exceptions begins. Empty if it has none."""
    lines, start, before = _without_margins(output).split("\n"), None, ""
    for number, line in enumerate(lines):
        goes_on = before in _SEPARATORS or before.startswith("Exception ignored ")
        if _PLAIN_HEADING.fullmatch(line) and not goes_on:
            start = number
        before = line or before
    if start is None:
        return ""
    # What a finalizer has raised ended nothing.
    return "\n".join(lines[start:]).partition("\nException ignored ")[0]


def outermost(sections: Sequence[Section], first_line: str = "") -> Section:
    """The exception that ended the script. Its first line tells for certain, if that is known."""
    named = [each for each in sections if each.message[:1] == [first_line]]
    return (named or [each for each in sections if each.link is not Link.QUOTED])[-1]


def headline(sections: Sequence[Section], outer: Section) -> str:
    """The exception that ended the script, and its root cause."""
    index = start = sections.index(outer)
    while sections[index].link is Link.CAUSED_BY:
        index -= 1
    # With no stated cause, what was being handled may be one, or may have nothing to do with it.
    is_incidental = _last_quoted(sections, index) == start and outer.link is Link.WHILE_HANDLING
    root = sections[_last_quoted(sections, 0 if is_incidental else index)].summary
    if not root or root in outer.summary:
        return outer.summary
    link = "while handling" if is_incidental else "caused by"
    return f"{_cut(outer.summary.rstrip('.'))}, {link} {_cut(root)}"


def being_handled(sections: Sequence[Section], index: int) -> Sequence[Section]:
    """The exceptions that were already on their way when this one began, as in a `finally`."""
    while index and sections[index].link is not Link.WHILE_HANDLING:
        index -= 1
    return sections[:index]


def _last_quoted(sections: Sequence[Section], index: int) -> int:
    while index + 1 < len(sections) and sections[index + 1].link is Link.QUOTED:
        index += 1
    return index


def abridged(sections: Sequence[Section], outer: Section) -> list[str]:
    """As much as fits in `MOST_LINES`. Libraries' frames go first, and every cut is marked."""
    for limits in _EVER_SHORTER:
        if len(lines := list(_lines(sections, outer, limits))) <= MOST_LINES:
            return lines
    return _first(lines, MOST_LINES - 1)


def _lines(sections: Sequence[Section], outer: Section, limits: _Limits) -> Iterator[str]:
    kept = {*sections[: limits.sections - 1], outer, sections[-1]}
    for is_kept, run in groupby(sections, kept.__contains__):
        if not is_kept:
            yield f"... {count(len(list(run)), 'more exception')} left out"
            continue
        for section in run:
            yield from section.heading
            yield from _frame_lines(section.frames, limits)
            yield from _first(section.message, limits.message_lines)


def _frame_lines(frames: Sequence[_Frame], limits: _Limits) -> Iterator[str]:
    numbers = range(len(frames))
    users = [number for number in numbers if not is_library_file(frames[number].file)]
    kept = {*numbers[-limits.library_frames :], *users[:1], *users[1 - limits.users_frames :]}
    for is_kept, run in groupby(numbers, kept.__contains__):
        some = [frames[number] for number in run]
        if is_kept:
            yield from (line for frame in some for line in frame.lines)
            continue
        packages = dict.fromkeys(name for each in some for name in _PACKAGE.findall(each.file))
        where = f", in {listed(packages)}" if packages else ""
        yield f"  ... {count(len(some), 'frame')} left out{where}"


def _first(lines: list[str], most: int) -> list[str]:
    if len(lines) <= most + 1:
        return lines
    return [*lines[:most], f"... {count(len(lines) - most, 'more line')} left out"]


def _without_margins(text: str) -> str:
    return _GROUP_MARGIN.sub("", text) if "+ Exception Group Traceback" in text else text


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 3]}..."
