"""Which ranks a host had when it went, and which hosts have them now."""

from __future__ import annotations

from meshcoord_coordinator.core.failures.verdicts import MOST_DEPARTURES, departure, with_departures
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_protocol.storage import Plan
from meshcoord_protocol.text import count


def on_new_plan(transition: Transition, next_plan: Plan) -> None:
    """Tell who takes over, in the log and in the verdict on the generation before."""
    plan, record = transition.job.plan, transition.job.record
    if not plan:
        return
    verdict = record.verdict
    if verdict and verdict.cause.generation != record.generation - 1:
        verdict = None
    # A new agent may have come back under the same id.
    known = [each.host for each in verdict.departures] if verdict else []
    dropped = [host for host in plan.host_ranks if host not in next_plan.host_ranks]
    hosts = list(dict.fromkeys([*known, *dropped]))
    for host in hosts[:MOST_DEPARTURES]:
        transition.log(EventKind.REPLACED, str(departure(host, plan, next_plan)))
    if others := hosts[MOST_DEPARTURES:]:
        transition.log(EventKind.REPLACED, f"{count(len(others), 'more host')} left the plan")
    if verdict and hosts:
        transition.update(verdict=with_departures(verdict, hosts, plan, next_plan))
