"""The values of `decide()`. Each is stored once, and never changes."""

from __future__ import annotations

from collections.abc import Iterator
from zlib import crc32

from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import Transition
from meshcoord_protocol.agent import Join, KnownState, Recall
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


def reconcile(job: Job, join: Join) -> Iterator[Recall | Decided]:
    """Ask for the values that only an agent has, and correct those that the store has otherwise."""
    known = join.known or KnownState()
    if lost := tuple(name for name in known.values if name not in job.values):
        yield Recall(lost)
    for name, checksum in zip(known.values, known.checksums, strict=False):
        if name in job.values and crc32(job.values[name]) != checksum:
            yield answer_for(job, name)


def take_back(transition: Transition, host: str, decided: Decided) -> None:
    """Store a value that an agent remembers, unless another has been decided meanwhile."""
    if decided.value is not None:
        check_name("a decided value's name", decided.name)
        check_range("a decided value's bytes", len(decided.value), 0, MAX_VALUE_BYTES)
        store(transition, decided.name, decided.value)
        if transition.job.values.get(decided.name, decided.value) != decided.value:
            transition.send([host], answer_for(transition.job, decided.name))


def store(transition: Transition, name: str, value: bytes) -> bool:
    """False if the name has a value already, or the run has no room for another."""
    job = transition.job
    if name in job.values or answer_for(job, name).refusal:
        return False
    job.values[name] = transition.change.values[name] = value
    return True
