"""The overlay's coordinators are rolled and cut off, under two jobs that must not notice."""

import json
import re

import pytest

from tests.kubernetes.namespace import TRAINING_IMAGE, step_of

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(1800)]

ROLLS, CUTS = 20, 10
JOBS = {"direct": "meshcoord:29400", "proxied": "nginx:29400"}
TRAINS = """
    import itertools, time, torch, meshcoord
    session = meshcoord.init()
    for step in itertools.count():
        torch.distributed.all_reduce(torch.ones(1)), session.step(step), time.sleep(0.2)
"""
NGINX = """
daemon off; events {}
http { server { listen 29400 http2; location / { grpc_pass grpc://meshcoord:29400; } } }
"""


@pytest.fixture
def team(new_namespace):
    team = new_namespace()
    team.start_coordinator("high-availability", [f"data-meshcoord-etcd-{n}" for n in range(3)])
    nginx = ("sh", "-c", f"echo '{NGINX}' > /tmp/conf; exec nginx -c /tmp/conf")
    team.kubectl(
        "run", "nginx", "--image", TRAINING_IMAGE, "--port=29400", "--expose", "--", *nginx
    )
    for name, address in JOBS.items():
        team.apply(team.job(TRAINS, f"--coordinator={address}", name=name))
    all_are_back(team)
    return team


def leader_of(team):
    """The latest term, and the name of the pod that has it."""
    found = re.findall(r"\[pod/(\S+)/.* leading, in term (\d+)", team.logs("app=meshcoord"))
    return max((int(term), pod) for pod, term in found)


def all_are_back(team, pod="deploy/meshcoord"):
    def is_whole(status):
        states = sorted(host["state"] for host in status["hosts"])
        return step_of(status) and len(states) == 3 and "unreachable" not in states

    for name in JOBS:
        assert team.status(name, is_whole, pod)["generation"] == 0, team.coordinator("events", name)


def no_host_was_lost(team):
    for name in JOBS:
        events = team.coordinator("events", name, "--json")
        kinds = [json.loads(line)["kind"] for line in events.splitlines()]
        assert (kinds.count("joined"), kinds.count("lost")) == (3, 0), events
    return True


def test_no_worker_restarts_when_the_coordinators_are_rolled(team):
    for _ in range(ROLLS):
        team.kubectl("rollout", "restart", "deploy/meshcoord")
        team.rolled_out()
        team.until(lambda: len(team.pods("app=meshcoord")) == 2, "the old pods to go")
        all_are_back(team)
    assert leader_of(team)[0] > ROLLS
    assert no_host_was_lost(team)


def test_no_worker_restarts_when_the_leader_is_cut_off_and_stays_an_endpoint(team):
    for _ in range(CUTS):
        term, name = leader_of(team)
        pod = team.get("pod", name)
        with team.cluster.nodes[pod["spec"]["nodeName"]].cutting_off(pod["status"]["podIP"]):
            team.wait_for(f"leading, in term {term + 1}\n", label="app=meshcoord")
            all_are_back(team, leader_of(team)[1])
            assert pod["status"]["podIP"] in team.kubectl("get", "endpointslices")
        team.until(
            lambda it=name: "standing by" in team.kubectl("logs", it, "--tail=3"), "a follower"
        )
    assert no_host_was_lost(team)


def test_a_rollout_with_a_wrong_store_stalls(team):
    before = leader_of(team)
    path = "/spec/template/spec/containers/0/args/-"
    patch = f'[{{"op": "add", "path": "{path}", "value": "--store=etcd://meshcoord-etcd:1"}}]'
    team.kubectl("patch", "deploy/meshcoord", "--type=json", "--patch", patch)
    team.wait_for("We can't lead", label="app=meshcoord")
    team.until(lambda: "NOT_SERVING" in team.kubectl("get", "events"), "the probe")
    told = team.kubectl("rollout", "status", "deploy/meshcoord", "--timeout=15s", check=False)
    assert ("timed out" in told, len(team.pods("app=meshcoord"))) == (True, 3)
    team.kubectl("rollout", "undo", "deploy/meshcoord")
    team.rolled_out()
    assert leader_of(team) == before
    assert no_host_was_lost(team)
