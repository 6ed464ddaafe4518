"""The ranks whose own work takes longer than their peers'. Each is timed by its own clock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import isclose
from statistics import median_low

from meshcoord_protocol.job import Host
from meshcoord_protocol.stalls import Straggler, Workload
from meshcoord_protocol.storage import Plan

# A rank that is 20% slower measures as less, since not all of its own work is slowed.
_NAMED_FROM, _CLEARED_BELOW = 1.12, 1.06
# So much slower in three steps of four.
_QUARTILE_FROM = 1.07
# A smaller excess is noise, or costs the job next to nothing.
_LEAST_SECONDS, _LEAST_SHARE = 0.002, 0.05
# Ranks in step have the same time for one. If they differ, some figure is out of date.
_IN_STEP_WITHIN = 0.1
# The share of the excess that must fall in one place for that to be named.
_MOSTLY = 0.75
# For a rank that is slow only at times: its excess as a share of all steps' time.
_COST_FROM, _COST_CLEARED_BELOW = 0.12, 0.06
_MOST_NAMED = 16
_PAUSE, _PAUSE_PER_HOST = 0.2, 0.002


class StragglerCheck:
    """One generation's latest figures. Agents resend them, so they aren't stored."""

    def __init__(self) -> None:
        # When to judge the figures that have come, all in one go.
        self.deadline: float | None = None
        self.named: tuple[Straggler, ...] = ()
        # For each rank that has peers, the time of its own work over that of theirs.
        self.ratios: dict[int, float] = {}
        self._workloads: dict[str, tuple[Workload, ...]] = {}
        self._announced: set[int] = set()

    def update(self, now: float, host: str, workloads: tuple[Workload, ...], hosts: int) -> None:
        self._workloads[host] = workloads
        self.deadline = self.deadline or now + _PAUSE + _PAUSE_PER_HOST * hosts

    def judge(self, plan: Plan, hosts: Mapping[str, Host]) -> list[Straggler]:
        """Bring `named` up to date, and return those that have never been named before."""
        self.deadline, before = None, {straggler.rank for straggler in self.named}
        found, self.ratios = [], {}
        for peers in self._by_role(hosts):
            usual = _usual(list(peers.values()))
            if len(peers) > 1:
                self.ratios |= {rank: each.own / usual.own for rank, each in peers.items()}
            in_the_mean = _usual(list(peers.values()), "mean_own")
            for rank, workload in peers.items():
                if workload.own > usual.own and _is_slow(workload, usual, rank in before):
                    found.append(_straggler(plan, rank, workload, usual, len(peers) - 1))
                elif _is_slow_at_times(workload, in_the_mean, rank in before):
                    self.ratios[rank] = workload.mean_own / in_the_mean.mean_own
                    found.append(_slow_at_times(plan, rank, workload, in_the_mean))
        found.sort(key=lambda each: (-self.ratios[each.rank], each.rank))
        self.named = tuple(found[:_MOST_NAMED])
        news = [straggler for straggler in self.named if straggler.rank not in self._announced]
        self._announced.update(straggler.rank for straggler in news)
        return news

    def _by_role(self, hosts: Mapping[str, Host]) -> Iterator[dict[int, Workload]]:
        """Ranks are peers if they have one --role and pipeline stage, and communicate as often."""
        every = [(host, each) for host, its_own in self._workloads.items() for each in its_own]
        stages = _stages(
            {r: each.partners for _, each in every if each.partners for r in each.ranks}
        )
        roles: dict[object, dict[int, Workload]] = defaultdict(dict)
        for host, workload in every:
            if workload.waits and workload.own and host in hosts:
                for rank in workload.ranks:
                    role = hosts[host].role, workload.partners, stages.get(rank), workload.waits
                    roles[role][rank] = workload
        return iter(roles.values())


def _stages(partners: Mapping[int, tuple[int, ...]]) -> dict[int, int | str]:
    """Each rank's place among those that sends connect it to, such as its pipeline's."""
    stages: dict[int, int | str] = {}
    for start in partners:
        if start in stages:
            continue
        connected, due = set(), [start]
        while due:
            if (rank := due.pop()) not in connected:
                connected.add(rank)
                due += (rank + offset for offset in partners.get(rank, ()))
        # Until all have reported, we can't tell, and each is a role of its own.
        is_whole = connected <= partners.keys()
        stages |= {r: n if is_whole else f"rank {r}" for n, r in enumerate(sorted(connected))}
    return stages


def _usual(workloads: list[Workload], figure: str = "own") -> Workload:
    middle = median_low(getattr(workload, figure) for workload in workloads)
    return next(workload for workload in workloads if getattr(workload, figure) == middle)


def _is_slow(workload: Workload, usual: Workload, was_slow: bool) -> bool:
    if was_slow:
        return workload.own >= _CLEARED_BELOW * usual.own
    return (
        workload.own >= _NAMED_FROM * usual.own
        and workload.own_quartile >= _QUARTILE_FROM * usual.own
        and workload.own - usual.own >= max(_LEAST_SECONDS, _LEAST_SHARE * usual.step)
        and isclose(workload.step, usual.step, rel_tol=_IN_STEP_WITHIN)
    )


def _is_slow_at_times(workload: Workload, usual: Workload, was_slow: bool) -> bool:
    if not (workload.mean_own and usual.mean_own):
        return False
    excess = workload.mean_own - usual.mean_own
    if was_slow:
        return excess >= _COST_CLEARED_BELOW * workload.mean_step
    # A pause that all ranks make reaches their figures one after another.
    is_in_step = abs(workload.mean_step - usual.mean_step) < excess / 2
    return is_in_step and excess >= max(_LEAST_SECONDS, _COST_FROM * workload.mean_step)


def _slow_at_times(plan: Plan, rank: int, workload: Workload, usual: Workload) -> Straggler:
    excess, host = workload.mean_own - usual.mean_own, plan.host_of(rank)
    loading = workload.mean_loading - usual.mean_loading
    where = ", mostly in loading data" if loading >= _MOSTLY * excess else ""
    message = (
        f"rank {rank} on host {host} is slow at times{where}: "
        f"the others wait for it for {excess / max(excess, workload.mean_step):.0%} of the time"
    )
    return Straggler(rank, host, round(workload.mean_own / usual.mean_own, 2), message)


def _straggler(plan: Plan, rank: int, workload: Workload, usual: Workload, peers: int) -> Straggler:
    ratio = workload.own / usual.own
    excess, host = workload.own - usual.own, plan.host_of(rank)
    loading, backward = workload.loading - usual.loading, workload.backward - usual.backward
    places = {
        "in loading data": loading,
        "in the backward pass": backward,
        "outside of the DataLoader and the backward pass": excess - loading - backward,
    }
    where = next((f", mostly {p}" for p, part in places.items() if part >= _MOSTLY * excess), "")
    others = "peer" if peers == 1 else f"{peers} peers"
    message = (
        f"rank {rank} on host {host} is {ratio - 1:.0%} slower than its {others}"
        f"{where}: its own work takes {workload.own * 1000:.0f} ms a step, against "
        f"{usual.own * 1000:.0f} ms"
    )
    return Straggler(rank, host, round(ratio, 2), message)
