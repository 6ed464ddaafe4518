"""Real etcd members, as processes of a lab."""

import importlib.util
import shutil
import signal

import pytest

from tests.support.harness import free_port


def need_etcd():
    if not (shutil.which("etcd") and shutil.which("etcdctl") and importlib.util.find_spec("aetcd")):
        pytest.skip("etcd, etcdctl or aetcd isn't installed")


class Etcd:
    def __init__(self, lab, machines=(None,), flags=(), scheme="http"):
        """A member on each machine, where None is this one's loopback."""
        need_etcd()
        self._lab, self._machines, self._flags, self._scheme = lab, machines, flags, scheme

        def address(machine):
            return machine.at(free_port()) if machine else f"127.0.0.1:{free_port()}"

        self.endpoints = [address(machine) for machine in machines]
        self._peers = [f"http://{address(machine)}" for machine in machines]
        self.members = [None] * len(machines)
        self.start(*range(len(machines)))

    def url(self, prefix="test", login=""):
        return f"etcd://{login}{','.join(self.endpoints)}/{prefix}"

    def member_flags(self, number):
        """Its place in the cluster, which restoring a snapshot needs too."""
        cluster = ",".join(f"m{n}={url}" for n, url in enumerate(self._peers))
        return [
            f"--name=m{number}",
            f"--initial-advertise-peer-urls={self._peers[number]}",
            f"--initial-cluster={cluster}",
        ]

    def start(self, *numbers):
        for number in numbers:
            client = f"{self._scheme}://{self.endpoints[number]}"
            flags = [
                *self.member_flags(number),
                f"--listen-client-urls={client}",
                f"--advertise-client-urls={client}",
                f"--listen-peer-urls={self._peers[number]}",
            ]
            self.members[number] = self._lab.start(
                "etcd", *flags, *self._flags, inside=self._machines[number]
            )
        for number in numbers:
            self.members[number].wait_for("ready to serve client requests")

    def kill(self, *numbers):
        for number in numbers:
            self.members[number].signal(signal.SIGKILL)
            self.members[number].exits(-signal.SIGKILL)
