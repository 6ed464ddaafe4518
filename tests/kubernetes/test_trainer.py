"""An unmodified Trainer goes through all that a cluster does to its pods, and ends bit-equal."""

import json
import re

import psutil
import pytest

from tests.kubernetes.namespace import container_of, step_of
from tests.support.harness import ROOT, kill_all

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(1800)]

STEPS = 240
# Its data comes slowly until the faults are through, and one of its rows may be huge.
DATA = """
class Rows(list):
    def __getitem__(self, index):
        time.sleep(0.1 if os.path.exists("slow") else 0)
        if os.environ["RANK"] == "1" and os.path.exists("huge row"):
            os.remove("huge row")
            [b"x" * 2**26 for _ in range(64)]
        return super().__getitem__(index)

data = Rows(data)
"""


def script():
    text = (ROOT / "examples/trainer.py").read_text().replace("import os\n", "import os, time\n")
    text = text.replace("max_steps=60", f"max_steps={STEPS}")
    return text.replace("sizes = ", f"{DATA}sizes = ")


def final_hash(team, name):
    assert team.ending_of(name) == "Complete"
    return re.search(r"hash is (\w+)", team.logs(f"job-name={name}"))[1]


def training_on(team, before=None):
    """Wait for a later generation or run to pass the step at which the last fault came."""

    def is_past(status):
        is_later = not before or any(status[key] != before[key] for key in ("run_id", "generation"))
        has_all = len(status["hosts"]) == 3 and status["phase"] == "running"
        return is_later and has_all and step_of(status) > (step_of(before) if before else 2) + 2

    return team.status(until=is_past)


def pods_with_ranks(team, status):
    index = {rank["host"].rpartition("-")[2] for rank in status["ranks"]}
    label = f"job-name=example,batch.kubernetes.io/job-completion-index in ({','.join(index)})"
    return [pod for pod in team.pods(label) if pod["status"]["phase"] == "Running"]


def delete(team, pods):
    team.kubectl("delete", "pod", pods[0]["metadata"]["name"])


def evict(team, pods):
    name = pods[-1]["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{team.name}/pods/{name}/eviction"
    team.kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))


def run_out_of_memory(team, pods):
    team.cue("huge row")
    team.wait_for("out of memory")


def kill_a_container(team, pods):
    """That is what running out of memory does under cgroup v2."""
    theirs = {"POD_NAMESPACE": team.name, "HOSTNAME": pods[0]["spec"]["hostname"]}.items()
    everyone = psutil.process_iter(["environ"])
    kill_all([each for each in everyone if theirs <= (each.info["environ"] or {}).items()])


def lose_a_node(team, pods):
    [coordinator] = team.pods("app=meshcoord")
    names = {pod["spec"]["nodeName"] for pod in pods} - {coordinator["spec"]["nodeName"]}
    node, taint = team.cluster.nodes[min(names)], "node.kubernetes.io/out-of-service"
    before = team.status()
    with node.dead():
        team.until(lambda: "NotReady" in team.kubectl("get", "node", node.name), "the node's loss")
        team.kubectl("taint", "node", node.name, f"{taint}=nodeshutdown:NoExecute")
        training_on(team, before)
    team.kubectl("taint", "node", node.name, f"{taint}-")


def suspend_and_resume(team, pods):
    team.kubectl("patch", "job", "example", "--patch", '{"spec": {"suspend": true}}')
    stopped = team.status(until=lambda status: status["phase"] == "stopped")
    team.kubectl("patch", "job", "example", "--patch", '{"spec": {"suspend": false}}')
    team.wait_for(f"restored step {step_of(stopped)} from disk")


def test_it_ends_as_an_undisturbed_run_does(team):
    team.apply(team.job(script(), name="undisturbed"))
    expected = final_hash(team, "undisturbed")

    team.cue("slow")
    job = team.job(script(), "--snapshot-dir=/shared/snapshots")
    container_of(job)["resources"]["limits"] = {"memory": "2Gi"}
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname"}
    spread["labelSelector"] = {"matchLabels": {"job-name": "example"}}
    spread["whenUnsatisfiable"] = "ScheduleAnyway"
    job["spec"]["template"]["spec"]["topologySpreadConstraints"] = [spread]
    team.apply(job)
    status = training_on(team)
    for fault in (lose_a_node, delete, evict, run_out_of_memory, kill_a_container):
        fault(team, pods_with_ranks(team, status))
        status = training_on(team, status)
    # Only the worker's own death has spent a restart, and nothing has gone back to the start.
    lost = [generation["steps_lost"] for generation in status["generations"][:-1]]
    assert (status["restarts"], None in lost) == (1, False)
    assert "set aside" not in team.coordinator("events", "example")
    suspend_and_resume(team, [])
    (team.folder / "slow").unlink()
    assert final_hash(team, "example") == expected
