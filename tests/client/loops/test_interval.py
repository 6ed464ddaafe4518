import pytest

from meshcoord._loops.interval import Interval


def snapshots(every, step_seconds, cost, steps, first_step_seconds=0.0):
    interval, now, taken = Interval(every, 0, 0.0), first_step_seconds, []
    for step in range(1, steps + 1):
        now += step_seconds
        if step < interval.next_check:
            continue
        if wait := interval.wait(step, now):
            interval.on_waiting(step, wait, now)
        else:
            interval.on_taken(step, now, now := now + cost)
            taken.append(step)
    return taken


def test_a_given_interval_is_kept_whatever_it_costs():
    assert snapshots(3, step_seconds=1, cost=50, steps=10) == [3, 6, 9]


@pytest.mark.parametrize(("step_seconds", "cost"), [(0.005, 0.01), (2, 0.5), (1, 0.001)])
def test_otherwise_they_take_under_two_percent_or_come_at_every_step(step_seconds, cost):
    taken = snapshots(0, step_seconds, cost, steps=10_000, first_step_seconds=300)
    assert taken[0] == 1
    share = len(taken) * cost / (10_000 * step_seconds)
    assert share < 0.02
    assert share > 0.005 or len(taken) == 10_000
