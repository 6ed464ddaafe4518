"""The files in deploy/, as far as they can be checked without running them."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from meshcoord_agent.cli import meshrun
from meshcoord_coordinator.cli.main import coordinator
from meshcoord_coordinator.stores.etcd.url import EtcdUrl
from meshcoord_protocol.address import parse_addresses
from meshcoord_protocol.mesh import Mesh
from tests.support.harness import BIN, ROOT

pytestmark = pytest.mark.ecosystem
yaml = pytest.importorskip("yaml")

DEPLOY = ROOT / "deploy"
FILES = sorted(file for file in DEPLOY.rglob("*") if file.is_file())
# Those that are whole by themselves. `make test-kubernetes` applies all.
MANIFESTS = {*DEPLOY.glob("kubernetes/**/*.yaml")} - {
    *DEPLOY.glob("kubernetes/*/kustomization.yaml"),
    *DEPLOY.glob("kubernetes/*/*.patch.yaml"),
    DEPLOY / "kubernetes/kubeflow/trainjob.yaml",
}


def mappings_in(value):
    if isinstance(value, dict):
        yield value
    for part in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from mappings_in(part)


def command_lines(file):
    text = file.read_text().replace("\\\n", "")
    # In scripts, units and comments: up to a pipe, a bracket or a backtick.
    pattern = r"(?:^#   |^srun .*?|^ExecStart=\S*/|\$\(|`)((?:meshrun|coordinator) [^|)`\n]*)"
    for line in re.findall(pattern, text, re.MULTILINE):
        yield shlex.split(line)
    if file.name == "Dockerfile":
        entrypoint, arguments = re.findall(r"(?m)^(?:ENTRYPOINT|CMD) (.*)", text)
        yield json.loads(entrypoint) + json.loads(arguments)
    if file.suffix == ".yaml":
        for mapping in mappings_in(list(yaml.safe_load_all(text))):
            words = [*mapping.get("command", ()), *mapping.get("args", ())]
            if words and words[0] not in ("etcd", "python"):
                # Our image's entry point.
                yield words if words[0] == "meshrun" else ["coordinator", *words]


def test_every_command_line_is_one_that_we_take():
    lines = [line for file in FILES for line in command_lines(file)]
    assert len(lines) >= 20
    for program, *words in lines:
        words = [word.replace("$(POD_IP)", "10.0.0.1") for word in words]
        command = meshrun if program == "meshrun" else coordinator.commands[words.pop(0)]
        flags = command.make_context(program, words).params
        for name in ("coordinator", "listen", "advertise"):
            assert not flags.get(name) or parse_addresses(flags[name])
        assert not flags.get("mesh") or Mesh.parse(flags["mesh"])
        if (store := flags.get("store")) and not store.startswith("sqlite:"):
            assert EtcdUrl.parse(store).endpoints


@pytest.mark.parametrize("file", sorted(MANIFESTS), ids=lambda file: file.name)
@pytest.mark.parametrize("version", ["1.31", "1.37"])
def test_manifests_fit_the_kubernetes_schemas(file, version):
    from kubernetes_validate import validate

    for manifest in yaml.safe_load_all(file.read_text()):
        if manifest["kind"] == "ClusterTrainingRuntime":  # Not built in, but its Job is.
            job = manifest["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]
            manifest = {"apiVersion": "batch/v1", "kind": "Job", **job, "metadata": {"name": "job"}}
        assert validate(manifest, version, strict=True)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd isn't installed")
def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path):
    unit = (DEPLOY / "systemd/meshcoord.service").read_text().replace("/usr/local/bin", str(BIN))
    (file := tmp_path / "meshcoord.service").write_text(unit)
    checked = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert (checked.returncode, "meshcoord" in checked.stderr) == (0, False), checked.stderr


@pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus isn't installed")
def test_every_alert_fires_in_trouble_and_none_otherwise():
    story = ROOT / "tests/ecosystem/alerts_test.yaml"
    checked = subprocess.run(["promtool", "test", "rules", story], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def job_fails(file, exit_codes):
    """Kubernetes' rules for an indexed Job. `exit_codes` has those of each index's pods in turn."""
    [spec] = [m["spec"] for m in yaml.safe_load_all(file.read_text()) if m["kind"] == "Job"]
    rules = [rule for rule in spec["podFailurePolicy"]["rules"] if "onExitCodes" in rule]

    def action(code):
        for rule in rules:
            if (code in rule["onExitCodes"]["values"]) == (rule["onExitCodes"]["operator"] == "In"):
                return rule["action"]
        return "Count"

    actions = [list(map(action, codes)) for codes in exit_codes]
    failed = [
        its
        for its in actions
        if "FailIndex" in its or its.count("Count") > spec["backoffLimitPerIndex"]
    ]
    return len(failed) > spec["maxFailedIndexes"] or any("FailJob" in its for its in actions)


def test_one_sick_node_fails_no_job_that_can_do_without_it(lab):
    gpus, tpus = DEPLOY / "kubernetes/gpu-job.yaml", DEPLOY / "kubernetes/tpu-job.yaml"
    [(_, *flags, _)] = command_lines(gpus)
    lab.meshrun(*flags, lab.script("")).is_refused("cuda devices were asked for")
    assert not job_fails(gpus, [[2] * 100])
    assert not job_fails(gpus, [[1]])
    assert not job_fails(tpus, [[2]])
    for code in (1, 2, 3):
        assert job_fails(gpus, [[code] * 100] * 5)
        assert job_fails(tpus, [[code] * 100] * 4)
