"""What a run's restarts have cost: in time, in steps, and as goodput."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshcoord_protocol.operator import Chapter, Totals

# What followed such a generation is missing from a restored store.
UNKNOWN_ENDING = "unknown"


class Loss(NamedTuple):
    """The cost of one generation's end. None stands for unknown, or for no end yet."""

    seconds: float | None
    steps: int | None
    # The steps were worked out from sampled step numbers.
    is_estimate: bool


def losses(chapters: Sequence[Chapter], now: float | None) -> Iterator[Loss]:
    """One for each generation. `now` is None for a run that has ended."""
    sign = _sign_of_work(chapters)
    for number, chapter in enumerate(chapters):
        if chapter.ending == UNKNOWN_ENDING:
            yield Loss(None, None, False)
            continue
        later = chapters[number + 1 :]
        back = (getattr(later[0], sign) or later[0].ended if later else None) or now
        if chapter.job_ended != chapter.ended:
            back = back or chapter.job_ended
        seconds = max(0.0, back - chapter.ended) if back and chapter.ended else None
        steps = _steps_lost(chapter, later)
        yield Loss(seconds, steps, steps is not None and chapter.steps_lost is None)


def totals(chapters: Sequence[Chapter], now: float | None, of_first: int | None = None) -> Totals:
    """Of the whole run, or of no more than so many of these generations and all before them."""
    if not chapters:
        return Totals()
    first, sign = chapters[0], _sign_of_work(chapters)
    since = getattr(first, sign) or first.ended
    total = first.earlier or Totals(since, is_partial=first.generation > 0)
    for chapter, loss in zip(chapters[:of_first], losses(chapters, now), strict=False):
        may_have_stepped = chapter.stepped is not None or sign != "stepped"
        is_restarted = loss.seconds is not None and not chapter.job_ended
        is_open = loss.steps is None and is_restarted and may_have_stepped
        total = replace(
            total,
            seconds_lost=total.seconds_lost + (loss.seconds or 0),
            steps_lost=total.steps_lost + (loss.steps or 0),
            seconds_repeated=total.seconds_repeated + _seconds_for(chapter, loss.steps or 0),
            steps_are_estimated=total.steps_are_estimated or loss.is_estimate,
            steps_are_unknown=total.steps_are_unknown or is_open,
            is_partial=total.is_partial or chapter.ending == UNKNOWN_ENDING,
        )
    return total


def goodput(total: Totals, until: float) -> float | None:
    """The share of the time since work began that went into steps that were kept."""
    if total.since is None or until <= total.since:
        return None
    return max(0.0, 1 - (total.seconds_lost + total.seconds_repeated) / (until - total.since))


def _sign_of_work(chapters: Sequence[Chapter]) -> str:
    """The furthest that this script's workers have been seen to get."""
    signs = ("stepped", "initialized")
    return next((s for s in signs if any(getattr(each, s) for each in chapters)), "started")


def _steps_lost(chapter: Chapter, later: Sequence[Chapter]) -> int | None:
    """A snapshot tells exactly. Otherwise the script's own step numbers show where it resumed."""
    if chapter.steps_lost is not None:
        return chapter.steps_lost
    resumed = next((c.steps for c in later if c.steps or c.ending == UNKNOWN_ENDING), None)
    if not (chapter.steps and resumed):
        return None
    if any(each.are_inferred or each.are_irregular for each in (chapter.steps, resumed)):
        return None
    if all(each.first == each.last for each in (chapter.steps, resumed)):
        return None  # One number doesn't show whether they skip.
    repeated = chapter.steps.last - resumed.first + 1
    # A step can be saved before it is counted.
    return max(0, repeated) if repeated >= -1 else None


def _seconds_for(chapter: Chapter, number: int) -> float:
    steps = chapter.steps
    if not (steps and chapter.stepped and steps.last > steps.first):
        return 0.0
    return (steps.last_at - chapter.stepped) * min(1.0, number / (steps.last - steps.first))
