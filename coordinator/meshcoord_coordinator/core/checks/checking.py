"""When hosts are checked: all before the first generation, and later spares while the job runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from meshcoord_coordinator.core import halting
from meshcoord_coordinator.core.checks import table
from meshcoord_coordinator.core.checks.evidence import Evidence, Findings
from meshcoord_coordinator.core.checks.progress import RunningCheck
from meshcoord_coordinator.core.checks.rounds import rounds
from meshcoord_coordinator.core.hosts import selection
from meshcoord_coordinator.core.hosts.addresses import came_by_several_routes, outside_addresses
from meshcoord_coordinator.core.hosts.selection import why_set_aside
from meshcoord_coordinator.core.state import Job
from meshcoord_coordinator.core.transition import EventKind, Transition
from meshcoord_coordinator.placement.topology import natural
from meshcoord_protocol.agent import Check, CheckPeer, CheckResult, Notice
from meshcoord_protocol.errors import EXIT_FAILED, EXIT_SUCCEEDED
from meshcoord_protocol.job import Phase
from meshcoord_protocol.limits import CHECK_ROUND_SECONDS, HEALTH_CHECK_SECONDS
from meshcoord_protocol.storage import Plan
from meshcoord_protocol.text import count, folded, one_line

# For an agent to import its framework, or to tell of its own timeout.
_GRACE_SECONDS = 120.0
# Hosts that keep coming and going must not put the start off for ever.
_MOST_CHECKS_BEFORE_START = 3


def on_attach(transition: Transition, host: str) -> None:
    job, running = transition.job, transition.job.checks.running
    spec = job.record.spec
    if (spec.check or spec.health_check) and host in job.hosts and not job.hosts[host].is_checked:
        job.checks.unchecked.add(host)
    if running and host in running.unanswered:
        transition.send([host], running.unanswered[host])


def on_result(transition: Transition, host: str, result: CheckResult) -> None:
    running = transition.job.checks.running
    if running and (order := running.unanswered.get(host)) and order.number == result.number:
        del running.unanswered[host]
        running.results[host] = replace(result, error=one_line(result.error))


def on_removal(job: Job, host: str) -> None:
    job.checks.unchecked.discard(host)
    if job.checks.running and host in job.checks.running.hosts:
        job.checks.running.unanswered.pop(host, None)
        _evidence(job).errors.setdefault(host, "it has left, or was lost")


def holds_up_start(transition: Transition, plan: Plan) -> bool:
    """Begin a check, if the first plan has a host that has had none."""
    checks = transition.job.checks
    if checks.unchecked.isdisjoint(plan.host_ranks):
        return False
    checks.checks_before_start += 1
    if checks.checks_before_start <= _MOST_CHECKS_BEFORE_START:
        _begin(transition)
    return checks.running is not None


def proceed(transition: Transition) -> None:
    job, checks = transition.job, transition.job.checks
    may_check_spares = job.record.phase is Phase.RUNNING and not job.record.halt
    if running := checks.running:
        if job.plan and not may_check_spares:  # Its hosts may be needed.
            _end(transition, running)
        elif not running.unanswered or transition.now >= running.deadline:
            _note_results(job, running)
            _next_round(transition, running)
    if checks.unchecked and may_check_spares and not checks.running:
        _begin(transition)


def _begin(transition: Transition) -> None:
    job, checks = transition.job, transition.job.checks

    def is_idle(host: str) -> bool:
        return not job.is_active(host) and host not in job.contact.absent

    # One that is out of contact is added again when it is back.
    checks.unchecked = set(filter(is_idle, checks.unchecked))
    if not (hosts := sorted(checks.unchecked, key=natural)):
        return
    _evidence(job).forget(checks.unchecked)
    if len(hosts) == 1 and job.record.spec.check:
        sound = (h.id for h in job.hosts.values() if h.is_checked and not why_set_aside(job, h))
        hosts += list(filter(is_idle, sound))[:1]
    everyone = job.hosts.values()
    checks.running = RunningCheck(
        hosts,
        rounds(hosts, _evidence(job), job.record.spec.check),
        outside_addresses(everyone),
        came_by_several_routes(everyone),
    )
    transition.log(
        EventKind.WAITING if not job.plan else EventKind.RUNNING, f"checking {folded(hosts)}"
    )
    _next_round(transition, checks.running)


def _next_round(transition: Transition, running: RunningCheck) -> None:
    job = transition.job
    due = next((r for r in running.rounds if r.loading or r.multiplying or r.pairs), None)
    if not due:
        _conclude(transition, running)
        return
    job.checks.rounds_so_far += 1

    def order(host: str) -> Check:
        accelerators = job.hosts[host].accelerator_indices
        address = running.addresses.get(host, job.hosts[host].address)
        return Check(
            job.checks.rounds_so_far, address, running.addresses_are_doubtful, accelerators
        )

    orders = {host: order(host) for host in due.loading}
    orders |= {host: replace(order(host), matmul=True) for host in due.multiplying}
    for pair in due.pairs:
        first, second = map(order, pair)
        devices = min(len(first.accelerators), len(second.accelerators)) or 1
        peer = CheckPeer(first.address, running.ports[pair[0]], True, devices)
        orders[pair[0]] = replace(first, peer=peer)
        orders[pair[1]] = replace(second, peer=replace(peer, is_first=False))
    seconds = HEALTH_CHECK_SECONDS if due.loading else CHECK_ROUND_SECONDS
    running.round, running.deadline = due, transition.now + seconds + _GRACE_SECONDS
    running.unanswered, running.results = orders, {}
    transition.change.orders += orders.items()


def _note_results(job: Job, running: RunningCheck) -> None:
    evidence, results = _evidence(job), running.results
    for host in running.unanswered:
        evidence.errors.setdefault(host, "its agent has not answered")
    for host in filter(results.__contains__, (*running.round.loading, *running.round.multiplying)):
        running.ports[host] = results[host].port
        if results[host].error:
            evidence.errors[host] = results[host].error
        elif running.round.multiplying:
            evidence.add_matmuls(host, results[host].measurements)
    for pair in running.round.pairs:
        if all(host in results for host in pair):
            # The second dials, so it knows best why the two never met.
            error = results[pair[1]].error or results[pair[0]].error
            rates = (each.rate for host in pair for each in results[host].measurements)
            evidence.add_link(pair, 0.0 if error else min(rates, default=0.0), error)


def _conclude(transition: Transition, running: RunningCheck) -> None:
    job, evidence = transition.job, _evidence(transition.job)
    _end(transition, running)
    here = [host for host in running.hosts if host in job.hosts]
    checked = [host for host in here if not job.hosts[host].is_checked]
    everything, members = evidence.findings(), set(running.hosts)
    faults = {host: why for host in checked if (why := why_set_aside(job, job.hosts[host]))}
    findings = Findings(
        faults | {host: why for host, why in everything.hosts.items() if host in members},
        {pair: why for pair, why in everything.links.items() if members.issuperset(pair)},
    )
    problems = table.problems(findings)
    if job.record.spec.check and not job.plan:
        transition.send(here[:1], Notice(table.table(running.hosts, evidence, findings), True))
    if job.record.spec.check_only:
        _end_job(transition, running, problems)
        return

    to_set_aside = findings.hosts | _one_end_of_each(findings, checked)
    for host in checked:
        why = one_line(to_set_aside.get(host, ""))
        transition.store(replace(job.hosts[host], is_checked=True, failed_check=why))
        selection.keep_out_for_hardware(job, host, transition.now)
    job.checks.unchecked.difference_update(checked)
    for problem in problems:
        transition.log(EventKind.WARNING, one_line(problem))
    if aside := folded(to_set_aside.keys() & checked):
        for line in (*problems, f"{aside} will be used only if no other host can be"):
            transition.send(job.hosts, Notice(f"warning: {line}"))
    elif checked:
        transition.log(EventKind.HEALTHY, f"{folded(checked)} passed the check")
    if job.plan:
        transition.resend_orders(checked)


def _one_end_of_each(findings: Findings, among: list[str]) -> dict[str, str]:
    """A job can't have both ends of a bad link. The end with more of them goes, or the later."""
    times, may_go, found = Counter(h for pair in findings.links for h in pair), set(among), {}
    for pair, why in findings.links.items():
        if (ends := may_go.intersection(pair)) and not any(host in found for host in pair):
            end = max(ends, key=lambda host: (times[host], natural(host)))
            found[end] = f"the link between {pair[0]} and {pair[1]} is bad: {why}"
    return found


def _end_job(transition: Transition, running: RunningCheck, problems: list[str]) -> None:
    if problems:
        message = "\n".join(["the check has failed:", *problems])
        halting.end(transition, Phase.FAILED, EXIT_FAILED, message)
    else:
        hosts, links = len(running.hosts), len(_evidence(transition.job).links)
        message = f"all is sound: {count(hosts, 'host')} and {count(links, 'link')} were tested"
        halting.end(transition, Phase.SUCCEEDED, EXIT_SUCCEEDED, message)


def _end(transition: Transition, running: RunningCheck) -> None:
    transition.job.checks.running = None
    transition.send(running.hosts, Check(transition.job.checks.rounds_so_far, is_over=True))


def _evidence(job: Job) -> Evidence:
    job.checks.evidence = job.checks.evidence or Evidence(job.record.spec.device)
    return job.checks.evidence
