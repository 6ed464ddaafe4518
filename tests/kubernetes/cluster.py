"""A real Kubernetes of three nodes, in network namespaces that have no way out.

`python -m tests.kubernetes.cluster` keeps one up until Ctrl-C, to try things by hand.
"""

import contextlib
import json
import os
import secrets
import signal
import subprocess

import trustme

from tests.kubernetes.cgroups import Cgroups, our_cgroups
from tests.support.etcd import Etcd
from tests.support.harness import ROOT, scratch_lab, wait_until
from tests.support.network import Network, run
from tests.support.network import why_unavailable as why_no_network

BUILD = ROOT / "build/kubernetes"
SERVICES = "10.96.0.0/24"
_PROGRAMS = (BUILD / "conda/bin", BUILD / "debian/usr/bin", BUILD / "debian/usr/sbin")


def why_unavailable():
    if not (BUILD / "images").exists():
        return "`make test-kubernetes` builds what it needs"
    return why_no_network() or ("memory" not in our_cgroups() and "the nodes need cgroup v1")


class Node:
    def __init__(self, lab, number, machine, dns):
        self.name, self.machine, self.pods = f"node{number}", machine, f"10.244.{number}.0/24"
        self._lab, self._process = lab, None
        self._cgroups = Cgroups(machine.namespace)
        lab.write(f"{self.name}/resolv.conf", f"nameserver {dns}\n")
        bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True}
        bridge["ipam"] = {"type": "host-local", "subnet": self.pods}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        lab.write(f"{self.name}/cni/pods.conflist", json.dumps(network))
        # Without CAP_SYS_RESOURCE, neither it nor the kubelet may lower an OOM score.
        containerd = f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "localhost/pause:dev"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni.bin_dir = "{BUILD}/debian/usr/lib/cni"
            cni.conf_dir = "{lab.folder}/{self.name}/cni"
        """
        lab.write(f"{self.name}/containerd.toml", containerd)
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "clusterDNS": [dns],
            "clusterDomain": "cluster.local",
            "evictionHard": {"memory.available": "100Mi"},
            # No image could be pulled again.
            "imageGCHighThresholdPercent": 100,
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": 0,
            # It then changes none.
            "protectKernelDefaults": True,
            "resolvConf": "",
            "volumePluginDir": "/run/volume-plugins",
        }
        lab.write(f"{self.name}/kubelet.json", json.dumps(kubelet))

    def power_on(self):
        namespaces = ("--cgroup", "--ipc", "--mount", "--pid", "--uts")
        self._process = self._lab.start(
            *self._cgroups.prefix,
            *self.machine.prefix,
            *("unshare", *namespaces, "--mount-proc", "--kill-child"),
            *(ROOT / "tests/kubernetes/node.sh", self.name, self.machine.address),
            env={"IMAGES": str(BUILD / "images")},
        )

    @contextlib.contextmanager
    def dead(self):
        """As after a loss of power: no connection is closed."""
        self.machine.drop()
        with self.cutting_off(self.pods):
            self._process.signal(signal.SIGKILL)
            try:
                yield
            finally:
                self.machine.mend()
                self.power_on()

    @contextlib.contextmanager
    def cutting_off(self, ips):
        """The kubelet still reaches those pods, so they stay endpoints of their Services."""
        rules = f"""table ip cut {{ chain forwarded {{
            type filter hook forward priority -10; ip saddr {ips} drop; ip daddr {ips} drop;
        }}; }}"""
        run(*self.machine.prefix, "nft", "--file", "-", input=rules)
        try:
            yield
        finally:
            run(*self.machine.prefix, "nft", "delete table ip cut")

    def close(self):
        if self._process:
            self._process.popen.kill()
        self._cgroups.remove()


class Cluster:
    def __init__(self, lab, network, stack):
        self.lab, self.control = lab, network.machine()
        path = os.pathsep.join([lab.environment["PATH"], "/usr/sbin"])
        lab.environment = {k: v for k, v in lab.environment.items() if "proxy" not in k.lower()}
        lab.environment["PATH"] = os.pathsep.join([*map(str, _PROGRAMS), path])
        lab.environment["KUBECONFIG"] = str(lab.folder / "kubeconfig")
        self._write_credentials()

        self.nodes = {}
        for number in (1, 2, 3):
            node = Node(lab, number, network.machine(), dns=self.control.address)
            self.nodes[node.name] = stack.enter_context(contextlib.closing(node))
        for node in self.nodes.values():
            node.machine.ip(f"route add {SERVICES} via {self.control.address}")
            for other in {self.control.namespace, *self._namespaces} - {node.machine.namespace}:
                run("ip", "-n", other, "route", "add", node.pods, "via", node.machine.address)
        self._start_control_plane()
        for node in self.nodes.values():
            node.power_on()
        wait_until(self.has_all_nodes, "the nodes", patience=600)

    @property
    def _namespaces(self):
        return [node.machine.namespace for node in self.nodes.values()]

    def has_all_nodes(self):
        conditions = (node["status"].get("conditions", ()) for node in self.get("nodes")["items"])
        ready = [
            c for its in conditions for c in its if (c["type"], c["status"]) == ("Ready", "True")
        ]
        return len(ready) == len(self.nodes)

    def kubectl(self, *arguments, input="", check=True):
        """Gives what it has printed, and its errors too if it may fail."""
        command = (*self.control.prefix, "kubectl", *map(str, arguments))
        settings = {"env": self.lab.environment, "cwd": ROOT, "text": True, "timeout": 300}
        done = subprocess.run(command, input=input, capture_output=True, **settings)
        assert done.returncode == 0 or not check, f"{arguments}\n{done.stdout}{done.stderr}"
        return done.stdout if check else done.stdout + done.stderr

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def _write_credentials(self):
        """Every component is the administrator. Pods get service accounts, as anywhere."""
        authority, folder, token = trustme.CA(), self.lab.folder, secrets.token_hex(16)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        ours = authority.issue_cert(self.control.address, "10.96.0.1")
        ours.private_key_pem.write_to_path(folder / "key.pem")
        ours.cert_chain_pems[0].write_to_path(folder / "cert.pem")
        self.lab.write("tokens.csv", f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://{self.control.at(6443)}"}
        server["certificate-authority"] = str(folder / "ca.pem")
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.lab.write("kubeconfig", json.dumps(config))

    def _start_control_plane(self):
        def start(program, flags):
            words = (f"--{name}={value}" for name, value in flags.items())
            return self.lab.start(program, *words, inside=self.control)

        etcd, address = Etcd(self.lab, [self.control], ["--unsafe-no-fsync"]), self.control.address
        api = {
            "advertise-address": address,
            "authorization-mode": "RBAC",
            "etcd-servers": f"http://{etcd.endpoints[0]}",
            "kubelet-preferred-address-types": "InternalIP",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": "key.pem",
            "service-account-signing-key-file": "key.pem",
            "service-cluster-ip-range": SERVICES,
            "tls-cert-file": "cert.pem",
            "tls-private-key-file": "key.pem",
            "token-auth-file": "tokens.csv",
        }
        server = start("kube-apiserver", api)
        ask = ("get", "--raw=/readyz")
        wait_until(lambda: self.kubectl(*ask, check=False) == "ok", "the API", server.__str__)
        alone = {"kubeconfig": "kubeconfig", "leader-elect": "false", "secure-port": 0}
        start("kube-scheduler", alone)
        files = {"root-ca-file": "ca.pem", "service-account-private-key-file": "key.pem"}
        start("kube-controller-manager", alone | files | {"flex-volume-plugin-dir": "plugins"})
        zone = "kubernetes cluster.local in-addr.arpa {\n kubeconfig kubeconfig test\n}"
        start("coredns", {"conf": self.lab.write("Corefile", f". {{\n {zone}\n}}\n")})


@contextlib.contextmanager
def running():
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network()))
        yield Cluster(stack.enter_context(scratch_lab(parent=BUILD)), network, stack)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), running() as cluster:
        inside = f"ip netns exec {cluster.control.namespace}"
        config = cluster.lab.environment["KUBECONFIG"]
        print(f"alias kubectl='{inside} {_PROGRAMS[0]}/kubectl --kubeconfig {config}'", flush=True)
        signal.pause()
