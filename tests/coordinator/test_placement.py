import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_coordinator.core.placement import explain_misfit, place
from meshcoord_protocol.job import Host, JobSpec
from meshcoord_protocol.mesh import Mesh

HOSTS = [Host(name, name, 2) for name in ("node7", "node66", "node07x", "node100")]


@given(st.permutations(HOSTS))
def test_names_sort_naturally_whatever_the_order_of_joining(hosts):
    plan = place(JobSpec(nnodes=4), hosts)
    assert [slot.host for slot in plan.slots] == ["node7", "node07x", "node66", "node100"]
    assert plan.digest == place(JobSpec(nnodes=4), HOSTS).digest


def test_hosts_may_bring_different_numbers_of_devices():
    plan = place(JobSpec(2, Mesh.parse("dp=-1,tp=2")), [Host("a", "a", 4), Host("b", "b", 2)])
    assert (str(plan.mesh), plan.first_devices) == ("dp=3,tp=2", [0, 4])


@pytest.mark.parametrize(
    ("mesh", "devices", "message"),
    [
        (
            "dp=3,tp=4",
            [4, 4],
            "mesh dp=3,tp=4 needs 12 devices, but 2 hosts x 4 devices give 8.\n"
            "Use --devices-per-host 6, or let one axis adapt: --mesh dp=-1,tp=4",
        ),
        (
            "dp=-1,tp=4",
            [1, 2],
            "mesh dp=-1,tp=4 needs a multiple of 4 devices, but 2 hosts with 1 to 2 devices give 3."
            "\nChange --mesh, --nnodes or --devices-per-host.",
        ),
    ],
)
def test_a_misfit_shows_the_arithmetic(mesh, devices, message):
    assert explain_misfit(Mesh.parse(mesh), devices) == message
