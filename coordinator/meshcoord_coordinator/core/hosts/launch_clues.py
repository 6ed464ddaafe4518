"""Why a job's hosts may not have come: who was turned away, and what the launch line suggests."""

from __future__ import annotations

from meshcoord_coordinator.core.inputs import Clue
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.agent import LaunchHints, Notice
from meshcoord_protocol.job import Host, Phase
from meshcoord_protocol.text import one_line

_MOST_CLUES = 8
# Hosts that were started together have usually come by then.
_PATIENCE_SECONDS = 20.0


def on_join(transition: Transition, host: Host, hints: LaunchHints) -> None:
    job, gathering = transition.job, transition.job.gathering
    for subject in (host.id, host.address):
        gathering.clues.pop(subject, None)
    if job.plan:
        return
    gathering.scheduled = hints.scheduled or gathering.scheduled
    if len(job.hosts) == 1:
        gathering.if_alone = one_line(hints.if_alone)
        gathering.advise_at = transition.now + _PATIENCE_SECONDS


def on_clue(transition: Transition, clue: Clue) -> None:
    job, clues = transition.job, transition.job.gathering.clues
    if not lacks_hosts(job) or (clue.about not in clues and len(clues) >= _MOST_CLUES):
        return
    is_new, clues[clue.about] = clue.about not in clues, clue.text
    if is_new and clue.is_urgent:
        _tell(transition, clue.text)


def tick(transition: Transition) -> None:
    gathering = transition.job.gathering
    if gathering.advise_at is not None and gathering.advise_at <= transition.now:
        gathering.advise_at = None
        if guess := _guess(transition.job):
            _tell(transition, f"no other host has come in {_PATIENCE_SECONDS:g} s. {guess}")


def lacks_hosts(job: Job) -> bool:
    spec = job.record.spec
    is_short = job.hosts_at_hand < spec.nnodes + spec.spares
    return bool(job.hosts) and is_short and not job.record.outcome


def advice(job: Job) -> str:
    """What to tell of a job that has given up waiting."""
    if clues := job.gathering.clues.values():
        return "\n".join(text[0].upper() + text[1:] for text in clues)
    if guess := _guess(job):
        return f"{guess}\nIf the others were only late, raise --join-timeout."
    return "Start the missing agents sooner, or raise --join-timeout."


def _guess(job: Job) -> str:
    is_alone = len(job.hosts) == 1 and job.record.phase is Phase.WAITING
    return job.gathering.if_alone if is_alone and not job.gathering.clues else ""


def _tell(transition: Transition, text: str) -> None:
    transition.log(EventKind.WARNING, one_line(text))
    transition.send(transition.job.hosts, Notice(f"warning: {text}"))
