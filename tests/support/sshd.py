"""A real sshd on each of some machines, and an ssh config that lets a test's user in."""

import shutil
import subprocess

import pytest

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/bin")


class Sshds:
    """They are known as node1, node2 and so on, which only the ssh config can resolve."""

    def __init__(self, lab, machines, settings=""):
        if not SSHD:
            pytest.skip("sshd isn't installed")
        self._lab, self.machines = lab, {f"node{n}": m for n, m in enumerate(machines, start=1)}
        folder = lab.home / "ssh"
        folder.mkdir()
        key = folder / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        # A login has none of our variables. These keep it in the lab.
        kept = (
            "HOME",
            "TEST_LAB",
            "TMPDIR",
            "RES_OPTIONS",
            "CUDA_VISIBLE_DEVICES",
            "TPU_SKIP_MDS_QUERY",
        )
        (folder / "sshd_config").write_text(f"""
            HostKey {key}
            AuthorizedKeysFile {key}.pub
            StrictModes no
            PidFile none
            {settings}
            SetEnv {" ".join(f"{name}={lab.environment[name]}" for name in kept)}
        """)
        aliases = (f"Host {name}\nHostName {m.address}\n" for name, m in self.machines.items())
        (folder / "config").write_text(f"""{"".join(aliases)}
            Host *
            IdentityFile {key}
            StrictHostKeyChecking no
            UserKnownHostsFile /dev/null
            LogLevel error
            KexAlgorithms curve25519-sha256
        """)
        # ssh finds its config by the passwd file, and not by HOME.
        wrapper = f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n'
        lab.write("bin/ssh", wrapper, executable=True)
        lab.environment["PATH"] = f"{lab.folder}/bin:{lab.environment['PATH']}"
        start = f"mount -t tmpfs none /run && mkdir /run/sshd && exec {SSHD} -D -e -f $0"
        self.servers = {
            name: lab.start("sh", "-c", start, folder / "sshd_config", inside=machine)
            for name, machine in self.machines.items()
        }
        for server in self.servers.values():
            server.wait_for("Server listening")

    def processes_of_ours(self):
        return [p for p in self._lab.living() if p.is_running() and not p.name().startswith("sshd")]
