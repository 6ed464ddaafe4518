import itertools
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshcoord_coordinator.placement.axis_spans import axis_spans
from meshcoord_coordinator.placement.plan import explain_misfit, place
from meshcoord_protocol.job import Accelerator, Host, JobSpec
from meshcoord_protocol.mesh import Axis, Mesh


def hosts_at(*places, devices=2):
    """Each place is ZONE/RACK, perhaps followed by :DOMAIN."""
    hosts = []
    for number, where in enumerate(places):
        topology, _, domain = where.partition(":")
        gpus = (Accelerator(0, f"GPU-{number}", domain=domain),)
        hosts.append(Host(f"n{number}", "", devices, topology=topology, accelerators=gpus))
    return hosts


def order(mesh, hosts, nnodes=None, previous=None):
    plan = place(JobSpec(nnodes or len(hosts), Mesh.parse(mesh)), hosts, previous)
    return " ".join(slot.host for slot in plan.slots)


def explain(mesh, hosts):
    plan = place(JobSpec(len(hosts), Mesh.parse(mesh)), hosts)
    return {span.axis: span for span in axis_spans(plan, {host.id: host for host in hosts})}


@st.composite
def clusters(draw, most_hosts=6):
    """Equal hosts in uneven racks, and a mesh over some or all of them."""
    racks = st.sampled_from(["z1/r1", "z1/r1:x", "z1/r1:y", "z1/r2", "z2/r1", "z2/r3:z"])
    hosts = hosts_at(
        *draw(st.lists(racks, min_size=1, max_size=most_hosts)), devices=draw(st.integers(1, 4))
    )
    nnodes = draw(st.integers(1, len(hosts)))
    shape, left = [], nnodes * hosts[0].devices
    for _ in range(2):
        shape.append(draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= shape[-1]
    return JobSpec(nnodes, Mesh(tuple(map(Axis, "abc", [*shape, left])))), hosts


def distances(mesh, hosts):
    """From the inside out: how far apart the devices of one block of axes can be."""

    def distance(one, other):
        domain = one.accelerators[0].domain
        closeness = [
            one is other,
            domain and domain == other.accelerators[0].domain,
            one.topology == other.topology,
            one.topology[:2] == other.topology[:2],
        ]
        return next((level for level, close in enumerate(closeness) if close), 4)

    owners = [host for host in hosts for _ in range(host.devices)]
    sizes = [math.prod(mesh.shape[index:]) for index in reversed(range(len(mesh.shape)))]
    return [
        max(distance(owners[n - n % size], host) for n, host in enumerate(owners)) for size in sizes
    ]


@settings(max_examples=200)
@given(clusters())
def test_no_other_arrangement_keeps_the_inner_axes_closer(cluster):
    spec, hosts = cluster
    by_id = {host.id: host for host in hosts}
    ours = distances(spec.mesh, [by_id[slot.host] for slot in place(spec, hosts).slots])
    assert ours == min(
        distances(spec.mesh, each) for each in itertools.permutations(hosts, spec.nnodes)
    )


@given(clusters(most_hosts=24), st.randoms(), st.booleans())
def test_every_device_is_used_once_and_shuffling_changes_nothing(cluster, random, uneven):
    spec, hosts = cluster
    if uneven:
        spec = replace(spec, mesh=Mesh.parse("a=-1,b=1"))
        hosts = [replace(host, devices=random.randint(1, 4)) for host in hosts]
    plan = place(spec, hosts)
    assert len(plan.host_ranks) == spec.nnodes
    starts = zip(plan.first_devices, plan.slots, strict=True)
    used = [first + device for first, slot in starts for device in range(slot.devices)]
    assert used == list(range(plan.mesh.size))
    assert place(spec, random.sample(hosts, len(hosts))) == plan

    survivors = [host for host in hosts if host.id != plan.slots[0].host]
    assert place(spec, survivors, plan) == place(spec, survivors[::-1], plan)


def test_the_digest_is_the_same_under_any_hash_seed_and_in_any_release():
    program = (
        "from tests.coordinator.placement.test_plan import *;"
        "hosts = set(hosts_at('z/a', 'z/b', 'z/a:x', 'y/b', 'z/b', 'z/a:x'));"
        "print(place(JobSpec(4, Mesh.parse('dp=-1,tp=4')), hosts).digest[:16])"
    )
    command = [sys.executable, "-c", program]
    digests = {
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": s}) for s in "123"
    }
    assert digests == {b"c23bf60c27bacb13\n"}


def test_names_sort_naturally():
    hosts = [Host(name, name, 2) for name in ("node100", "node66", "node07x", "node7")]
    assert order("dp=-1", hosts) == "node7 node07x node66 node100"


def test_an_axis_that_must_cross_racks_does_so_as_seldom_as_it_can():
    hosts = hosts_at(*["z/a"] * 3, *["z/b"] * 3)
    assert order("dp=3,tp=4", hosts) == "n0 n1 n2 n5 n3 n4"


def test_the_tightest_set_is_chosen_and_an_nvlink_domain_beats_a_rack():
    assert order("dp=-1", hosts_at("z/a", "z/b", "z/c", "z/c", "z/c", "z/d"), 4) == "n0 n2 n3 n4"
    assert order("dp=-1", hosts_at("z/a", "z/a", "z/b:x", "z/c:x"), 2) == "n2 n3"


def test_a_node_rank_is_obeyed_even_by_a_replacement():
    a, b, c = hosts_at("", "", "")
    hosts = [replace(a, node_rank=2), b, c]
    assert order("dp=-1", hosts) == "n1 n2 n0"
    previous = place(JobSpec(3), hosts)
    wrong, right = (Host(name, "", 2, node_rank=slot) for name, slot in (("m1", 1), ("m2", 2)))
    assert place(JobSpec(3), [b, c, wrong], previous) is None
    assert order("dp=-1", [b, c, wrong, right], 3, previous) == "n1 n2 m2"


def test_uneven_hosts_are_ordered_so_that_the_inner_axis_stays_inside_those_that_fit_it():
    hosts = [Host("a", "", 2), Host("b", "", 4), Host("c", "", 2)]
    assert order("dp=-1,tp=4", hosts) == "b a c"


def test_uneven_hosts_stay_with_their_racks():
    hosts = [
        Host(name, "", size, topology=rack)
        for name, size, rack in zip("abcdef", [4, 8, 4] * 2, "xxxyyy", strict=True)
    ]
    assert order("pp=2,dp=2,tp=8", hosts) == "b a c e d f"


def test_among_uneven_hosts_the_tightest_set_that_fits_is_chosen():
    hosts = [Host("a", "", 8, topology="y/r"), Host("b", "", 8, topology="z/r")]
    hosts.append(Host("c", "", 4, topology="y/r"))
    assert order("dp=-1", hosts, 2) == "a c"
    assert order("dp=16", hosts, 2) == "a b"
    assert order("dp=3,tp=4", [replace(host, topology="") for host in hosts], 2) == "a c"


def test_each_axis_says_what_it_crosses():
    axes = explain("pp=2,dp=2,cp=2,tp=2", hosts_at(*["y/a", "y/b", "z/c", "z/d"] * 2))
    assert [span.crosses for span in axes.values()] == ["zone", "rack", "host", None]
    assert not any(span.warning for span in axes.values())


@pytest.mark.parametrize(
    ("mesh", "places", "warning"),
    [
        ("dp=4,tp=3", [""] * 3, "axis tp=3 crosses hosts. A size that divides 4 would keep it"),
        ("dp=2,tp=8", ["z/a"] * 4, "axis tp=8 crosses hosts."),
        ("dp=2,tp=12", ["z/a", "z/b", "z/c"] * 2, "crosses racks. A size that divides 8"),
        ("dp=2,tp=8", [":x", ":y"] * 2, None),
    ],
)
def test_an_inner_axis_that_could_be_closer_gets_a_warning(mesh, places, warning):
    given = explain(mesh, hosts_at(*places, devices=4))["tp"].warning
    assert warning in given if warning else given is None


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
