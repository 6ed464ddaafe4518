"""The systemd unit, under a real systemd that is the first process of a pod."""

import json

import pytest

from tests.kubernetes.namespace import TRAINING_IMAGE
from tests.support.harness import ROOT

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]

# The pod isn't privileged, so /sys and /proc/sys, which are the whole machine's, stay read-only.
BOOT = """
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /sys/fs/cgroup
mount --mkdir -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
mount --make-rshared /run  # Or a service wouldn't see its credentials.
container=test exec /lib/systemd/systemd --unit=sysinit.target
"""


def test_the_unit_serves_a_job_and_is_started_again_when_it_dies(new_namespace):
    team = new_namespace()
    container = {"name": "machine", "image": TRAINING_IMAGE}
    container["command"] = ["unshare", "--cgroup", "sh", "-ec", BOOT]
    container["securityContext"] = {"capabilities": {"add": ["SYS_ADMIN"]}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "machine"}}
    team.until(lambda: team.get("serviceaccounts")["items"], "the service account")
    team.apply(pod | {"spec": {"containers": [container], "enableServiceLinks": False}})

    def shell(line, **settings):
        return team.kubectl("exec", "--stdin", "machine", "--", "sh", "-ec", line, **settings)

    def wait_for(line, text):
        team.until(lambda: text in shell(line, check=False), text)

    wait_for("systemctl is-active sysinit.target | sed s/^/is-/", "is-active")
    unit = (ROOT / "deploy/systemd/meshcoord.service").read_text()
    shell("cat > /etc/systemd/system/meshcoord.service", input=unit)
    shell("coordinator token --token-file /etc/meshcoord/token; systemctl enable --now meshcoord")
    ours = "--coordinator localhost --token-file /etc/meshcoord/token"
    shell(f"meshrun {ours} --join-timeout 60 --job first --no-python true")
    assert shell("stat -c %u /var/lib/meshcoord/jobs.db") != "0\n"

    shell("systemctl kill --signal=KILL meshcoord")
    wait_for("journalctl --unit meshcoord", "leading, in term 2")
    status = shell(f"coordinator status first {ours} --json")
    assert json.loads(status)["phase"] == "succeeded"
