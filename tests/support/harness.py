"""Real processes in a scratch folder. When a test ends, none of them may be left."""

import contextlib
import importlib.util
import itertools
import json
import os
import random
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

import meshcoord

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PATIENCE = 90
# On a busy machine, hosts that start together may join further apart than the usual last call.
LONG_LAST_CALL = "--rdzv-conf=last_call_timeout=10"
QUOTED = re.compile(r"^  output {9}.*\n(?: {17}.*\n)*", re.MULTILINE)
STAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (?=meshrun: |error: )")
needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="jax isn't installed")

# Scripts import this to wait for the test, and to tell it things.
CUES = """
import json, os, sys, time

def wait(name):
    deadline = time.monotonic() + 400
    while not os.path.exists(name):
        assert time.monotonic() < deadline, f"no cue {name}"
        time.sleep(0.01)

def give(name):
    open(name, "w").close()

def tell(**facts):
    # One write, since a library's threads may be printing too.
    told = json.dumps({"rank": int(os.environ.get("RANK", 0)), **facts})
    sys.stdout.write(f"FACTS {told}\\n")
"""


def wait_until(condition, what="", explain=lambda: "", patience=None):
    began, patience = time.monotonic(), patience or PATIENCE
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < patience, f"gave up waiting for {what or condition}\n{explain()}"
        # Looking takes time from the processes that we wait for.
        time.sleep(min(0.02 + waited / 20, 0.2))
    return value


def _ports():
    """Each of pytest's processes has its own, since a port is chosen long before it is used."""
    number = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    processes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    # They are below the range from which the kernel hands out ports.
    ours = range(20_000, 29_000)[number::processes]
    return itertools.cycle(random.sample(ours, len(ours)))


_PORTS = _ports()


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no free port")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def title_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def make_unkillable(lab, pid):
    """Start a tracer. Until that exits, the process can't be reaped, as after a fault of a GPU."""
    seize = f"print('seized', ctypes.CDLL(None).ptrace(0x4206, {pid}, 0, 0))"
    tracer = lab.python("-c", f"import ctypes, time; {seize}; time.sleep(600)")
    if tracer.wait_for(r"seized (\S+)\n") != "0":
        pytest.skip("this container may not trace processes")
    return tracer


class Process:
    def __init__(self, command, logs, **popen):
        self._out, self._err = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.popen = subprocess.Popen(list(map(str, command)), **streams | popen)
        self.pid = self.popen.pid

    @property
    def raw(self):
        return self._out.read_bytes()

    @property
    def out(self):
        return self.raw.decode(errors="replace")

    @property
    def err(self):
        return re.sub(STAMP, "", self.stamped_err)

    @property
    def stamped_err(self):
        """With the times at the start of meshrun's own lines."""
        return self._err.read_text(errors="replace")

    @property
    def facts(self):
        """What the script has passed to `cues.tell`, by rank and then in order."""
        told = map(json.loads, re.findall(r"FACTS (.*)\n", self.out))
        return sorted(told, key=lambda facts: facts["rank"])

    def wait_for(self, pattern, times=1):
        def found():
            ended = self.popen.poll() is not None
            # A verdict quotes a worker's last lines, and they must not count twice.
            matches = re.findall(pattern, re.sub(QUOTED, "", self.out + self.err))
            assert len(matches) >= times or not ended, f"ended without {pattern!r}\n{self}"
            return matches if len(matches) >= times else None

        return wait_until(found, repr(pattern), self.__str__)[times - 1]

    def wait_for_facts(self, count):
        self.wait_for(r"FACTS .*\n", times=count)
        return self.facts

    def exits(self, code):
        wait_until(lambda: self.popen.poll() is not None, "the exit", self.__str__)
        assert self.popen.returncode == code, f"exit code {self.popen.returncode}\n{self}"
        return self

    def is_refused(self, *phrases):
        self.exits(2)
        assert "Traceback" not in self.err
        assert self.err.count("error: ") == 1, self.err
        for phrase in phrases:
            assert phrase in self.err
        return self

    def signal(self, signum):
        self.popen.send_signal(signum)

    def signal_all(self, signum):
        """The agent and everything below it, children first, as a scheduler would. The agent is
        held meanwhile, so that it doesn't matter how long we take."""
        process = psutil.Process(self.pid)
        process.suspend()
        for member in [*reversed(process.children(recursive=True)), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signum)
        if signum != signal.SIGSTOP:
            self.signal(signal.SIGCONT)

    def standbys(self):
        tree = psutil.Process(self.pid).children(recursive=True)
        return [p for p in tree if title_of(p)[:1] == ["meshcoord standby"]]

    def wait_for_standbys(self, count, patience=None):
        """Until this many have made all the imports that the agent knows of."""

        def ready():
            found = [p for p in self.standbys() if title_of(p)[1:2] == ["ready"]]
            return len(found) == count and found

        return wait_until(ready, "the standbys", self.__str__, patience)

    def descendant(self, title):
        tree = psutil.Process(self.pid).children(recursive=True)
        [found] = [p for p in tree if is_alive(p.pid) and p.cmdline()[:1] == [title]]
        return found

    def __str__(self):
        return f"$ {' '.join(self.popen.args)}\n{self.out[-4000:]}\n{self.err[-4000:]}"


class Lab:
    def __init__(self, folder, bin=BIN):
        self.bin = bin
        self.folder = folder / "work"
        self.home = folder / "home"
        self.address = f"127.0.0.1:{free_port()}"
        self._logs = folder
        self._libraries = folder / "site-packages"
        self._processes = []
        # Not under `folder`, whose path is too long for a Unix socket.
        self._tmp = tempfile.TemporaryDirectory(prefix="lab-")
        for made in (self.folder, self.home, self._libraries):
            made.mkdir()
        ours = (
            "MESHCOORD_",
            "XDG_",
            "OMP_",
            "PYTHONUNBUFFERED",
            "PYTEST_",
            "TPU_",
            "SLURM_",
            "PET_",
            "KUBERNETES_",
        )
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {
            "HOME": str(self.home),
            "PATH": f"{bin}:{os.environ['PATH']}",
            "PYTHONPATH": str(self._libraries),
            "CUDA_VISIBLE_DEVICES": "",
            # torch asks DNS for the name behind each TCPStore connection, even on loopback.
            "RES_OPTIONS": "attempts:0",
            "TPU_SKIP_MDS_QUERY": "1",
            # Idle threads would spin, on cores that other tests are using.
            "OMP_WAIT_POLICY": "PASSIVE",
            "OPENBLAS_THREAD_TIMEOUT": "4",
            # Most scripts here crash on purpose, and make no steps.
            "MESHCOORD_RESTART_BACKOFF": "0",
            "TMPDIR": self._tmp.name,
            "TEST_LAB": secrets.token_hex(8),
        }
        self.write("cues.py", CUES)

    def write(self, name, text, executable=False):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        if executable:
            path.chmod(0o755)
        return name

    def script(self, text):
        return self.write("train.py", text)

    def library(self, name, text):
        """Install a module, as pip would."""
        (path := self._libraries / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return name

    def cue(self, name):
        (self.folder / name).touch()

    def start(self, *command, env=(), inside=None, **popen):
        """`inside` is a machine of the `network` fixture."""
        command = (*inside.prefix, *command) if inside else command
        logs = self._logs / f"process-{len(self._processes)}"
        environment = self.environment | dict(env)
        self._processes.append(Process(command, logs, cwd=self.folder, env=environment, **popen))
        return self._processes[-1]

    def python(self, *arguments, **settings):
        return self.start(self.bin / Path(sys.executable).name, "-u", *arguments, **settings)

    def meshrun(self, *arguments, **settings):
        return self.start(self.bin / "meshrun", *arguments, **settings)

    def coordinator(self, *arguments, **settings):
        return self.start(self.bin / "coordinator", *arguments, **settings)

    def serve(self, *flags, **settings):
        flags = ("--listen", self.address, "--store", "sqlite:jobs.db", *flags)
        coordinator = self.coordinator("serve", *flags, **settings)
        coordinator.wait_for("listening on")
        return coordinator

    def ask(self, *arguments, **settings):
        return self.coordinator(*arguments, "--coordinator", self.address, **settings)

    def why(self, **settings):
        return json.loads(self.ask("why", "job", "--json", **settings).exits(0).out)

    def agent(self, host, *arguments, job="job", nnodes=2, **settings):
        flags = ("--coordinator", self.address, "--job", job, "--nnodes", nnodes, "--host-id", host)
        return self.meshrun(*flags, *arguments, **settings)

    def agents(self, *arguments, **settings):
        return [self.agent(host, *arguments, **settings) for host in "ab"]

    def client(self):
        file = self.home / ".config/meshcoord/token"
        return meshcoord.Client(self.address, token_file=file, insecure=not file.exists())

    def status(self, job="job", until=lambda status: True):
        def current():
            with contextlib.suppress(meshcoord.NotFound), self.client() as client:
                status = client.status(job)
                return until(status) and status

        return wait_until(current, "the status", lambda: "\n".join(map(str, self._processes)))

    def living(self):
        """Every process that came from this lab, however it has hidden itself."""
        mark = self.environment["TEST_LAB"]
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("TEST_LAB") == mark]

    def close(self):
        for process in self._processes:
            process.popen.kill()
            process.popen.wait()
        try:
            wait_until(lambda: not self.living(), "every process to end", self.living)
        finally:
            kill_all(self.living())
            self._tmp.cleanup()


@contextlib.contextmanager
def scratch_lab(sweep=False, parent=None):
    """For use outside of pytest. `sweep` is for launchers that leave their workers behind."""
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        contextlib.closing(Lab(Path(folder))) as lab,
    ):
        try:
            yield lab
        finally:
            if sweep:
                kill_all(lab.living())
