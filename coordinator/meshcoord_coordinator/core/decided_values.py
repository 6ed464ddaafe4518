"""The values of `decide()`. Each is stored once, and never changes."""

from __future__ import annotations

from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Transition
from meshcoord_protocol.agent import Join, Recall
from meshcoord_protocol.job import Decided
from meshcoord_protocol.limits import (
    MAX_TOTAL_VALUE_BYTES,
    MAX_VALUE_BYTES,
    MAX_VALUES,
    check_name,
    check_range,
)


def answer_for(job: Job, name: str) -> Decided:
    if name in job.values:
        return Decided(name, job.values[name])
    if len(job.values) >= MAX_VALUES or sum(map(len, job.values.values())) >= MAX_TOTAL_VALUE_BYTES:
        most = f"{MAX_VALUES} values or {MAX_TOTAL_VALUE_BYTES // 2**20} MiB"
        return Decided(name, refusal=f"a run can decide at most {most}", is_final=True)
    return Decided(name)


def recall_lost(job: Job, join: Join) -> Recall | None:
    """The request for the values that an agent remembers and the store doesn't have, if any."""
    known = join.known.values if join.known else ()
    lost = tuple(name for name in known if name not in job.values)
    return Recall(lost) if lost else None


def take_back(transition: Transition, decided: Decided) -> None:
    """Store a value that an agent remembers, and that the store had lost."""
    if decided.value is not None:
        check_name("a decided value's name", decided.name)
        check_range("a decided value's bytes", len(decided.value), 0, MAX_VALUE_BYTES)
        store(transition, decided.name, decided.value)


def store(transition: Transition, name: str, value: bytes) -> bool:
    """False if the name has a value already, or the run has no room for another."""
    job = transition.job
    if name in job.values or answer_for(job, name).refusal:
        return False
    job.values[name] = transition.change.values[name] = value
    return True
