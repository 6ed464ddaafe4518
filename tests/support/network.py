"""Machines for a test: network namespaces on switches of their own, with no way out."""

import os
import secrets
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path


def run(*command, **settings):
    subprocess.run(command, check=True, capture_output=True, text=True, **settings)


def why_unavailable():
    if os.geteuid() != 0:
        return "network namespaces need root"
    if missing := [tool for tool in ("ip", "nft", "unshare") if not shutil.which(tool)]:
        return f"{missing[0]} isn't installed"
    if subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode:
        return "this container may not make network namespaces"
    return None


@dataclass(frozen=True)
class Machine:
    namespace: str
    # One for each switch.
    addresses: list[str]
    # Once it exists, it stands in for /etc/hosts.
    hosts_file: Path

    @property
    def address(self):
        return self.addresses[0]

    @property
    def prefix(self):
        """For a command to run there, under a hostname that doesn't resolve."""
        rename = f'echo {self.namespace} > /proc/sys/kernel/hostname; exec "$@"'
        if self.hosts_file.exists():
            rename = f"mount --bind {self.hosts_file} /etc/hosts; {rename}"
        return ("ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-c", rename, "sh")

    def resolve(self, names):
        """Let these names resolve there. Only commands that start after the first call see it."""
        lines = (f"{ip} {name}\n" for name, ip in {"localhost": "127.0.0.1", **names}.items())
        self.hosts_file.write_text("".join(lines))

    def at(self, port, switch=0):
        address = self.addresses[switch]
        return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"

    def drop(self, match='meta iifname != "lo"'):
        """Lose the incoming packets that match. With none given, cut the machine off."""
        outgoing = 'oifname != "lo" drop' if "iifname" in match else ""
        self._nft(f"""table inet faults {{
            chain incoming {{ type filter hook input priority 0; {match} drop; }}
            chain outgoing {{ type filter hook output priority 0; {outgoing}; }}
        }}""")

    def ip(self, arguments):
        run("ip", "-n", self.namespace, *arguments.split())

    def forward(self, outside, port, to_port):
        """Let one port of an address lead here, as a Kubernetes Service does. Nothing else does."""
        self._nft(f"""table ip service {{
            chain incoming {{
                type nat hook prerouting priority -100;
                ip daddr {outside} tcp dport {port} dnat to {self.address}:{to_port};
            }}
        }}""")

    def throttle(self, destination, rate):
        """Limit what it sends there."""
        for rule in (
            "qdisc add dev eth0 root handle 1: htb",
            f"class add dev eth0 parent 1: classid 1:1 htb rate {rate}",
            f"filter add dev eth0 parent 1: protocol ip u32 match ip dst {destination} flowid 1:1",
        ):
            run("tc", "-n", self.namespace, *rule.split())

    def limit_link(self, rate, interface="eth0"):
        """All that it sends there waits in one queue."""
        rule = f"qdisc add dev {interface} root tbf rate {rate} burst 256kb latency 20ms"
        run("tc", "-n", self.namespace, *rule.split())

    def limit_flows(self, rate, interface="eth0"):
        """Each connection gets this much, unless its port's lowest bits are also another's."""
        rules = [f"qdisc add dev {interface} root handle 1: htb"]
        for number in range(1, 257):
            match = f"protocol ip u32 match ip sport {2 * (number - 1)} 0x1fe"
            rules.append(f"class add dev {interface} parent 1: classid 1:{number} htb rate {rate}")
            rules.append(f"filter add dev {interface} parent 1: {match} flowid 1:{number}")
        run("tc", "-n", self.namespace, "-batch", "-", input="\n".join(rules))

    def mend(self):
        self._nft("delete table inet faults")

    def _nft(self, rules):
        run("ip", "netns", "exec", self.namespace, "nft", "--file", "-", input=rules)


class Network:
    def __init__(self):
        self._stem = f"meshtest-{secrets.token_hex(4)}"
        self._namespaces = []
        self._switches = set()
        self._folder = tempfile.TemporaryDirectory()
        self._hub = self._add_namespace()

    def machine(self, switches=(0,), ipv6=False):
        """Its interfaces are made in the order of the switches' numbers."""
        namespace = self._add_namespace()
        number, addresses = len(self._namespaces), {}
        for switch in sorted(switches):
            hub, here = ("ip", "-n", self._hub), ("ip", "-n", namespace)
            bridge, port, interface = f"switch{switch}", f"port{switch}-{number}", f"eth{switch}"
            if switch not in self._switches:
                self._switches.add(switch)
                run(*hub, "link", "add", bridge, "up", "type", "bridge")
            run(*hub, "link", "add", port, "type", "veth", "peer", interface, "netns", namespace)
            run(*hub, "link", "set", port, "master", bridge, "up")
            address = addresses[switch] = (
                f"fd00:{switch + 1}::{number}" if ipv6 else f"10.77.{switch}.{number}"
            )
            subnet = (f"{address}/64", "nodad") if ipv6 else (f"{address}/24",)
            run(*here, "address", "add", *subnet, "dev", interface)
            run(*here, "link", "set", interface, "up")
        hosts_file = Path(self._folder.name, namespace)
        return Machine(namespace, [addresses[switch] for switch in switches], hosts_file)

    def close(self):
        self._folder.cleanup()
        for namespace in self._namespaces:
            run("ip", "netns", "delete", namespace)

    def _add_namespace(self):
        name = f"{self._stem}-{len(self._namespaces)}"
        run("ip", "netns", "add", name)
        self._namespaces.append(name)
        run("ip", "-n", name, "link", "set", "lo", "up")
        return name
