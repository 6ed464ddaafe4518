"""The runtime for Kubeflow Trainer v2, with its real SDK and schemas.

Its controllers, and JobSet's, come only as images. `start` stands in for them: it makes the Job and
the Service that they would. TRAINER_CRDS may name Trainer's folder manifests/base/crds, and the API
server then checks our files against those too.
"""

import os

import pytest
import yaml

from tests.kubernetes.cluster import BUILD
from tests.kubernetes.namespace import DEPLOY, container_of, pod_of, shipped, step_of

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]

GROUP = "trainer.kubeflow.org"
KINDS = {
    "ClusterTrainingRuntime": "Cluster",
    "TrainingRuntime": "Namespaced",
    "TrainJob": "Namespaced",
}
# Trainer's models drop whatever they don't know.
CHECK_THE_SCHEMA = """
import sys, yaml
from kubeflow_trainer_api import models
ours = yaml.safe_load(open(sys.argv[1]))
assert getattr(models, f"TrainerV1alpha1{ours['kind']}").from_dict(ours).to_dict() == ours
"""
SUBMIT = """
import sys
from kubeflow.trainer import CustomTrainer, KubernetesBackendConfig, TrainerClient

def train():
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        dist.barrier()
        assert dist.get_rank() == 0
    dist.all_reduce(total := torch.ones(1))
    print("the sum is", total.item())

client = TrainerClient(KubernetesBackendConfig(namespace=sys.argv[1]))
print(client.train(runtime="meshcoord", trainer=CustomTrainer(func=train, num_nodes=2)))
"""


def with_sdk(cluster, *arguments):
    settings = {"env": {"PYTHONPATH": str(BUILD / "kubeflow")}, "inside": cluster.control}
    return cluster.lab.python(*arguments, **settings).exits(0).out.strip()


def definition_of(kind, scope):
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": anything}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{GROUP}"},
        "spec": {"group": GROUP, "names": names, "scope": scope, "versions": [version]},
    }


@pytest.fixture(scope="module", autouse=True)
def runtime(cluster):
    if real := os.environ.get("TRAINER_CRDS"):
        cluster.kubectl("apply", "--server-side", "--kustomize", real)
    else:
        definitions = yaml.safe_dump_all(definition_of(*each) for each in KINDS.items())
        cluster.kubectl("apply", "--filename=-", input=definitions)
    cluster.kubectl("wait", "--for=condition=Established", "crds", "--all")
    cluster.kubectl("apply", "--filename", DEPLOY / "kubeflow/runtime.yaml")


def start(team, name):
    """Returns the Job's name."""
    trainer = team.get("trainjob", name)["spec"]["trainer"]
    [replicated] = shipped("kubeflow/runtime.yaml")[0]["spec"]["template"]["spec"]["replicatedJobs"]
    job, nodes = replicated["template"], trainer["numNodes"]
    job |= {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"{name}-node-0"}}
    job["spec"] |= {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
    labels = {"jobset.sigs.k8s.io/jobset-name": name}
    job["spec"]["template"]["metadata"] = {"labels": labels}
    pod_of(job)["subdomain"] = name
    container = container_of(job)
    container |= {"command": trainer["command"], "resources": trainer.get("resourcesPerNode", {})}
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    container["env"] += [
        {"name": "PET_NNODES", "value": str(nodes)},
        {"name": "PET_NPROC_PER_NODE", "value": "1"},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": index}}},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}
    team.apply(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": headless}, job
    )
    return job["metadata"]["name"]


@pytest.mark.parametrize("file", ["runtime.yaml", "trainjob.yaml"])
def test_the_files_fit_trainers_schemas(cluster, file):
    assert with_sdk(cluster, "-c", CHECK_THE_SCHEMA, DEPLOY / "kubeflow" / file) == ""


def test_the_trainjob_outlives_its_first_pod(team):
    team.kubectl("apply", "--filename", DEPLOY / "kubeflow/trainjob.yaml")
    job = start(team, "example")
    team.status(until=step_of)
    first = f"job-name={job},batch.kubernetes.io/job-completion-index=0"
    team.kubectl("delete", "pods", "--selector", first)
    assert team.ending_of(job) == "Complete"
    assert (team.status()["generation"], "restored step" in team.logs("job-name")) == (1, True)


def test_the_sdks_torchrun_is_meshrun(team):
    name = with_sdk(team.cluster, team.cluster.lab.write("submit.py", SUBMIT), team.name)
    assert 'torchrun "submit.py"' in team.get("trainjob", name)["spec"]["trainer"]["command"][-1]
    assert team.ending_of(start(team, name)) == "Complete"
    assert (team.logs("job-name").count("the sum is 2.0"), team.status(name)["restarts"]) == (2, 1)
