"""One user's part of the cluster: the files of deploy/ applied in a namespace, with a volume."""

import json
import secrets
import textwrap

import yaml

from tests.support.harness import CUES, ROOT, wait_until

DEPLOY = ROOT / "deploy/kubernetes"
TRAINING_IMAGE = "localhost/meshcoord-training:dev"


def shipped(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def pod_of(job):
    return job["spec"]["template"]["spec"]


def container_of(job):
    return pod_of(job)["containers"][0]


def step_of(status):
    return status["progress"]["step"] if status["progress"] else 0


class Namespace:
    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"team-{secrets.token_hex(3)}"
        cluster.kubectl("create", "namespace", self.name)
        # Jobs have it as /shared.
        self.folder = self._make_folder("shared")
        (self.folder / "cues.py").write_text(CUES)

    def kubectl(self, *arguments, **settings):
        return self.cluster.kubectl("--namespace", self.name, *arguments, **settings)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def apply(self, *manifests):
        self.kubectl("apply", "--filename=-", input=yaml.safe_dump_all(manifests))

    def until(self, condition, what, patience=180):
        return wait_until(condition, what, self.__str__, patience)

    def start_coordinator(self, folder="coordinator", claims=("meshcoord",)):
        for claim in claims:
            self._provide_volume(claim, self._make_folder(claim))
        self.kubectl("apply", "--kustomize", DEPLOY / folder)
        self.rolled_out()

    def rolled_out(self):
        told = self.kubectl("rollout", "status", "deploy/meshcoord", "--timeout=180s", check=False)
        assert "successfully rolled out" in told, self

    def coordinator(self, *arguments, pod="deploy/meshcoord", check=True):
        return self.kubectl("exec", pod, "--", "coordinator", *arguments, check=check)

    def status(self, job="example", until=lambda status: True, pod="deploy/meshcoord"):
        def current():
            told = self.coordinator("status", job, "--json", pod=pod, check=False)
            return told.startswith("{") and until(status := json.loads(told)) and status

        return self.until(current, f"the status of {job}")

    def job(self, script, *flags, name="example"):
        """cpu-job.yaml with this script and these flags, and its policies as they are."""
        [job] = shipped("cpu-job.yaml")
        job["metadata"]["name"] = name
        if not (self.folder / "train.py").exists():
            size = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
            claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": size}
            self._provide_volume("shared", self.folder)
            self.apply(claim | {"metadata": {"name": "shared"}})
        (self.folder / "train.py").write_text(textwrap.dedent(script))
        pod_of(job)["volumes"] += [
            {"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}
        ]
        container = container_of(job)
        container["volumeMounts"] += [{"name": "shared", "mountPath": "/shared"}]
        container["workingDir"] = "/shared"
        container["args"][-2:] = [*flags, "train.py"]
        return job

    def pods(self, label="job-name=example"):
        return self.get("pods", "--selector", label)["items"]

    def logs(self, label="job-name=example"):
        everything = ("--prefix", "--tail=-1", "--ignore-errors", "--max-log-requests=50")
        return self.kubectl("logs", "--selector", label, *everything, check=False)

    def wait_for(self, text, times=1, label="job-name=example"):
        self.until(lambda: self.logs(label).count(text) >= times, repr(text))

    def ending_of(self, job="example"):
        def ending():
            conditions = self.get("job", job)["status"].get("conditions", ())
            return next(
                (c["type"] for c in conditions if c["type"] in ("Complete", "Failed")), None
            )

        return self.until(ending, f"the end of Job {job}", patience=300)

    def cue(self, name):
        (self.folder / name).touch()

    def close(self):
        self.kubectl("delete", "deployments,jobs,statefulsets", "--all", "--cascade=orphan")
        self.kubectl("delete", "pods", "--all", "--grace-period=1")
        self.cluster.kubectl("delete", "namespace", self.name, "--wait=false")

    def _make_folder(self, name):
        (folder := self.cluster.lab.folder / "volumes" / self.name / name).mkdir(parents=True)
        folder.chmod(0o777)
        return folder

    def _provide_volume(self, claim, folder):
        """As a StorageClass would. Every node sees the folder."""
        spec = {
            "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
            "capacity": {"storage": "10Gi"},
            "claimRef": {"namespace": self.name, "name": claim},
            "hostPath": {"path": str(folder)},
        }
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "spec": spec}
        self.apply(volume | {"metadata": {"name": f"{self.name}-{claim}"}})

    def __str__(self):
        logs = ("--all-containers", "--prefix", "--tail=40", "--ignore-errors")
        return "\n".join(
            self.kubectl(*command, check=False)
            for command in (
                ("get", "jobs,pods", "--output=wide"),
                ("get", "events", "--field-selector=type=Warning"),
                ("logs", "--selector=app!=meshcoord-etcd", *logs),
            )
        )
