"""Checks on the pure core: which pairs are tested, and who is blamed."""

import math
from itertools import combinations

import pytest

from meshcoord_coordinator.core.checks.rounds import pairings
from meshcoord_coordinator.core.inputs import Received
from meshcoord_protocol.agent import Check, CheckResult, Measurement, Notice
from meshcoord_protocol.job import Phase
from tests.support.fake_cluster import Cluster


@pytest.mark.parametrize("size", [*range(1, 20), 64, 1001])
def test_every_pair_is_tested_among_few_hosts_and_each_host_often_among_many(size):
    rounds = list(pairings(range(size)))
    pairs = [pair for pairs in rounds for pair in pairs]
    assert all(len({*sum(each, ())}) == 2 * len(each) for each in rounds)
    assert len(pairs) == len(set(pairs))
    if size <= 16:
        assert set(pairs) == set(combinations(range(size), 2))
    else:
        assert len(rounds) == math.ceil(math.log2(size))
        assert min(sum(host in pair for pair in pairs) for host in range(size)) >= len(rounds) - 1


class Checked(Cluster):
    """`link` gives a pair's rate, or 0 if it is cut."""

    def __init__(self, hosts, link=lambda pair: 100, **spec):
        super().__init__(**{"nnodes": len(hosts), "check": True} | spec)
        self.link = link
        self.join(*hosts)

    def answer_rounds(self, most=1000):
        for _ in range(most):
            if not (running := self.job.checks.running):
                return
            partners = {h: p for p in running.round.pairs for h in p}
            rates = {pair: self.link(pair) for pair in running.round.pairs}
            for host, order in list(running.unanswered.items()):
                rate = rates[partners[host]] if order.peer else 1
                result = CheckResult(order.number, "" if rate else "cut", 1, (Measurement(rate),))
                self.apply(Received(host, result))


def problems(hosts, link):
    cluster = Checked(hosts, link, check_only=True)
    cluster.answer_rounds()
    outcome = cluster.record.outcome
    lines = outcome.message.splitlines()[1:]
    assert outcome.exit_code == bool(lines)
    return [line.partition(" is bad")[0] for line in lines]


@pytest.mark.parametrize("rate", [0, 10])
@pytest.mark.parametrize("size", [3, 4, 16, 100])
def test_a_bad_host_is_told_from_a_bad_link(size, rate):
    hosts = [f"n{number}" for number in range(size)]
    assert problems(hosts, lambda pair: rate if "n1" in pair else 100) == ["host n1"]
    bad = next(pairings(hosts))[0]
    assert problems(hosts, lambda pair: rate if pair == bad else 100) == [
        "the link between {} and {}".format(*bad)
    ]


def test_no_host_is_blamed_where_no_link_works_or_one_was_bad_only_once():
    assert len(problems("abc", lambda pair: 0)) == 3
    rates = iter([0, 5])
    assert problems("abcd", lambda pair: next(rates, 100)) == []


def test_one_end_of_a_bad_link_is_set_aside_before_the_first_generation():
    cluster = Checked("abc", lambda pair: 0 if pair == ("a", "b") else 100, nnodes=2, spares=1)
    assert cluster.job.plan is None
    cluster.answer_rounds()
    assert cluster.planned == "ac"
    table, warning = (each.message for each in cluster.orders["c"] if isinstance(each, Notice))
    assert "between a and b" in table
    assert "b will be used only if no other host can be" in warning


def test_a_host_that_is_lost_in_a_check_does_not_hold_it_up():
    cluster = Checked("abc", check_only=True)
    cluster.answer_rounds(2)
    cluster.lose("b")
    cluster.answer_rounds()
    assert "host b is bad: it has left" in cluster.record.outcome.message


def test_a_late_spare_is_checked_while_the_job_runs_and_holds_up_no_restart():
    cluster = Checked("ab", max_restarts=1)
    cluster.answer_rounds()
    cluster.join("c")
    assert not cluster.last("c", Check).is_over
    assert cluster.job.checks.running.hosts == ["c"]
    cluster.lose("b")
    assert cluster.last("c", Check).is_over
    assert (cluster.record.phase, cluster.planned) == (Phase.RUNNING, "ac")
    assert cluster.job.checks.running is None
