"""Machines for a test: network namespaces on switches of their own, with no way out."""

import os
import secrets
import shutil
import subprocess
from dataclasses import dataclass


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

    @property
    def address(self):
        return self.addresses[0]

    @property
    def prefix(self):
        """For a command to run there, under a hostname that doesn't resolve."""
        rename = f'echo {self.namespace} > /proc/sys/kernel/hostname; exec "$@"'
        return ("ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-c", rename, "sh")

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

    def mend(self):
        self._nft("delete table inet faults")

    def _nft(self, rules):
        run("ip", "netns", "exec", self.namespace, "nft", "--file", "-", input=rules)


class Network:
    def __init__(self):
        self._stem = f"meshtest-{secrets.token_hex(4)}"
        self._namespaces = []
        self._switches = set()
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
        return Machine(namespace, [addresses[switch] for switch in switches])

    def close(self):
        for namespace in self._namespaces:
            run("ip", "netns", "delete", namespace)

    def _add_namespace(self):
        name = f"{self._stem}-{len(self._namespaces)}"
        run("ip", "netns", "add", name)
        self._namespaces.append(name)
        run("ip", "-n", name, "link", "set", "lo", "up")
        return name
