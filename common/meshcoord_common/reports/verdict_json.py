"""Verdicts and stacks as the JSON that `why` and `stacks` print."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from meshcoord_common.reports.advice import advice, looks_stuck
from meshcoord_common.reports.verdict_text import explain, explain_stacks
from meshcoord_protocol.failure import Departure, Ranks, Stack, Timings, Verdict
from meshcoord_protocol.operator import JobStatus

_SETS_OF_RANKS = ("suspects", "victims", "also_failed", "stopped", "cut_short")


def why_json(status: JobStatus) -> dict[str, Any]:
    verdict = status.verdict
    ranks: dict[str, Ranks] = {name: getattr(verdict, name, Ranks()) for name in _SETS_OF_RANKS}
    return {
        "job": status.job,
        "phase": status.phase.value,
        "generation": verdict and verdict.cause.generation,
        "cause": verdict and cause_json(verdict) | {"output": list(verdict.cause.output)},
        **{name: list(some.first) for name, some in ranks.items()},
        "counts": {name: some.count for name, some in ranks.items()},
        "hosts_gone": [_departure(each) for each in (verdict.departures if verdict else ())],
        "stacks": [stack_json(stack) for stack in (verdict.stacks if verdict else ())],
        "dumps": (verdict and verdict.dumps) or None,
        "log": (verdict and verdict.log) or None,
        "steps_lost": verdict and verdict.restored and verdict.restored.steps_lost,
        "restored": verdict and verdict.restored and asdict(verdict.restored),
        "timings": asdict(verdict.timings if verdict else Timings()),
        "message": f"{explain(verdict) if verdict else 'no generation has failed'}\n{_now(status)}",
    }


def cause_json(verdict: Verdict) -> dict[str, Any]:
    cause, is_known = verdict.cause, not verdict.suspects
    return {
        "generation": cause.generation,
        "kind": cause.kind.value,
        "rank": cause.rank if is_known else None,
        "host": cause.host if is_known else None,
        "coords": {each.axis: each.position for each in verdict.coords} or None,
        "detail": cause.detail,
        "preempted": cause.preempted,
        "hardware": cause.is_hosts_hardware,
        "message": str(verdict),
    }


def announcement(job: str, event: dict[str, Any], verdict: Verdict | None) -> str:
    """What --on-event gets."""
    return json.dumps(event | {"job": job, "cause": verdict and cause_json(verdict)})


def stack_json(stack: Stack) -> dict[str, Any]:
    return {
        "ranks": list(stack.ranks),
        "activity": stack.activity.value,
        "steps": stack.steps,
        "frames": [asdict(frame) for frame in stack.frames],
        "message": explain_stacks([stack]),
    }


def _departure(departure: Departure) -> dict[str, Any]:
    return {
        "host": departure.host,
        "ranks": list(departure.ranks.first),
        "successors": list(departure.successors),
        "message": str(departure),
    }


def _now(status: JobStatus) -> str:
    if status.phase.is_final:
        is_news = not status.verdict or not status.reason.startswith(str(status.verdict))
        return f"job {status.job} has {status.phase}" + (f": {status.reason}" if is_news else "")
    doing = f"job {status.job} is {status.phase}, in generation {status.generation}"
    doing += f": {status.reason}" if status.reason else ""
    return f"{doing}\n{advice(status)}" if looks_stuck(status) else doing
