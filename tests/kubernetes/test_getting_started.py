"""The guide's way from nothing to a finished job, with the files as they ship."""

import json

import pytest

from tests.kubernetes.namespace import DEPLOY

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]

ASK_THE_PAGE = """
import sys, urllib.request as web
request = web.Request("http://127.0.0.1:29401/api/jobs", headers={"Authorization": sys.argv[1]})
print(web.urlopen(request).read().decode())
"""


def test_the_example_trains_and_can_be_looked_at(team):
    team.kubectl("apply", "--filename", DEPLOY / "cpu-job.yaml")
    assert team.ending_of() == "Complete"
    # No pod that had a rank was deleted for being the last to exit.
    assert team.logs().count("has pid") == 2
    assert "the weights' hash is" in team.logs()
    assert "succeeded" in team.coordinator("status", "example")

    # Neither the token nor the history is lost with the pod, or by applying the files again.
    token = team.coordinator("token").strip()
    team.kubectl("apply", "--kustomize", DEPLOY / "coordinator")
    team.kubectl("rollout", "restart", "deploy/meshcoord")
    team.rolled_out()
    lab, control = team.cluster.lab, team.cluster.control
    forward = ("--namespace", team.name, "port-forward", "deploy/meshcoord", 29401)
    (forwarding := lab.start("kubectl", *forward, inside=control)).wait_for("Forwarding from")
    page = lab.python("-c", ASK_THE_PAGE, f"Bearer {token}", inside=control).exits(0)
    assert [job["job"] for job in json.loads(page.out)["jobs"]] == [f"example.{team.name}"]
    forwarding.popen.terminate()


def test_each_coordinator_makes_a_token_of_its_own_unless_it_is_given_one(team, new_namespace):
    other, given = new_namespace(), new_namespace()
    given.kubectl("create", "secret", "generic", "meshcoord-token", "--from-literal=token=mine")
    other.start_coordinator(), given.start_coordinator()
    tokens = [each.coordinator("token").strip() for each in (team, other, given)]
    assert (len(tokens[0]), tokens[0] != tokens[1], tokens[2]) == (64, True, "mine")


@pytest.mark.parametrize("file", ["gpu-job.yaml", "tpu-job.yaml"])
def test_the_jobs_for_accelerators_get_pods_that_wait_for_those(new_namespace, file):
    (team := new_namespace()).kubectl("apply", "--filename", DEPLOY / file)
    team.until(lambda: "0/3 nodes are available" in team.kubectl("get", "events"), "the scheduler")
    assert {pod["status"]["qosClass"] for pod in team.pods("job-name")} == {"Burstable"}
