"""A new agent comes with the name of a job that the coordinator has."""

import pytest

from meshcoord_coordinator.core.hosts.relaunch import is_late, supersedes
from meshcoord_protocol.agent import Join, Stage
from meshcoord_protocol.errors import Unavailable, UsageError
from meshcoord_protocol.job import ARGUMENTS_TRAIT, Host, Trait
from tests.support.fake_cluster import HOST_TIMEOUT, LAST_CALL, Cluster


def traits(arguments):
    return (Trait(ARGUMENTS_TRAIT, arguments),)


def launched(arguments, **spec):
    cluster = Cluster(**spec)
    for name, its_own in zip("ab", arguments, strict=False):
        cluster.join(name, traits=traits(its_own))
    cluster.wait(LAST_CALL)
    return cluster


def newcomer(cluster, arguments, name="z", **join):
    return Join("job", cluster.spec, Host(name, "new", 2, traits=traits(arguments)), **join)


def test_other_arguments_are_refused_only_by_a_full_job_whose_name_was_guessed():
    full = launched("12")
    with pytest.raises(UsageError, match="a name of its own"):
        supersedes(full.job, newcomer(full, "3", job_is_guessed=True))
    assert not supersedes(full.job, newcomer(full, "2", job_is_guessed=True))
    assert not supersedes(full.job, newcomer(full, "3"))
    for has_room in (launched("1"), launched("12", spares=1)):
        assert not supersedes(has_room.job, newcomer(has_room, "3", job_is_guessed=True))


@pytest.mark.parametrize("silent_for", [None, 0])
def test_other_arguments_begin_a_new_run_once_the_old_agents_have_had_their_time(silent_for):
    cluster = launched("11")
    for host in "ab":
        cluster.disconnect(host, silent_for)
    with pytest.raises(Unavailable, match="may still be running"):
        supersedes(cluster.job, newcomer(cluster, "2"))
    cluster.wait(HOST_TIMEOUT)
    assert supersedes(cluster.job, newcomer(cluster, "2"))
    assert not supersedes(cluster.job, newcomer(cluster, "1"))


def test_a_late_host_never_runs_a_finished_elastic_job_again():
    cluster = launched("1", min_nodes=1)
    cluster.report("a", Stage.FINISHED)
    assert is_late(cluster.job, newcomer(cluster, "1", age=2), seconds_since_end=1)
    with pytest.raises(Unavailable):
        is_late(cluster.job, newcomer(cluster, "1", age=0), seconds_since_end=9)
    with pytest.raises(UsageError, match="came too late"):
        is_late(cluster.job, newcomer(cluster, "1", age=LAST_CALL), seconds_since_end=9)

    assert not is_late(cluster.job, newcomer(cluster, "1", name="a", age=0), seconds_since_end=9)
    assert not is_late(cluster.job, newcomer(cluster, "2", age=0), seconds_since_end=9)
    assert not is_late(cluster.job, newcomer(cluster, "1", age=0), seconds_since_end=601)
