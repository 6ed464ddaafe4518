"""The ways in which an import can change or read files, processes and sockets, and their world.

Each runs with `os` imported, `W` as its world's folder, and `PID` and `PORT` as a process and a
port of that world's.
"""

import contextlib
import fcntl
import os
import select
import shutil
import socket
import sqlite3
import subprocess
from pathlib import Path

import psutil

from tests.support.harness import free_port

LIBC = "import ctypes; libc = ctypes.CDLL(None); "
CHANGES = {
    **{f"open {mode}": f"open(W + 'data', '{mode}').write('x')" for mode in ("w", "a", "r+")},
    "open x": "open(W + 'new', 'x')",
    "pwrite": "os.pwrite(os.open(W + 'data', os.O_WRONLY), b'x', 1)",
    "truncate": "os.truncate(W + 'data', 1)",
    "O_TRUNC": "os.open(W + 'data', os.O_RDONLY | os.O_TRUNC)",
    "mmap": "import mmap; mmap.mmap(os.open(W + 'data', os.O_RDWR), 0)[0] = 1",
    "unlink": "os.unlink(W + 'data')",
    "unlinkat": "os.unlink('data', dir_fd=os.open(W, os.O_RDONLY))",
    "rename": "os.replace(W + 'data', W + 'new')",
    "mkdir": "os.makedirs(W + 'new/inner', exist_ok=True)",
    "rmdir": "os.rmdir(W + 'step-100')",
    "rmtree": "import shutil; shutil.rmtree(W + 'step-100', ignore_errors=True)",
    "chmod": "os.chmod(W + 'data', 0o600)",
    "utime": "os.utime(W + 'data')",
    "link": "os.link(W + 'data', W + 'new')",
    "symlink": "os.symlink('data', W + 'new')",
    "mkfifo": "os.mkfifo(W + 'new')",
    "copy": "import shutil; shutil.copyfile(W + 'data', W + 'new')",
    "touch": "import pathlib; pathlib.Path(W, 'new').touch()",
    "mkstemp": "import tempfile; tempfile.mkstemp(dir=W)",
    "through a temporary link": (
        "import tempfile\nwith tempfile.TemporaryDirectory() as own:\n"
        " os.symlink(W, own + '/link'); os.unlink(own + '/link/data')"
    ),
    "through a temporary hard link": (
        "import tempfile\nwith tempfile.TemporaryDirectory() as own:\n"
        " os.link(W + 'data', own + '/link'); open(own + '/link', 'w')"
    ),
    "sqlite": "import sqlite3; sqlite3.connect(W + 'db').executescript('create table b (c)')",
    "a log": "import logging; logging.FileHandler(W + 'data').emit(logging.makeLogRecord({}))",
    "flock": "import fcntl; fcntl.flock(HELD := open(W + 'data'), fcntl.LOCK_SH)",
    "reading a pipe": "os.read(os.open(W + 'pipe', os.O_RDONLY), 1)",
    "kill": "os.kill(PID, 19)",
    "killpg": "os.killpg(PID, 19)",
    "pidfd": "import signal; signal.pidfd_send_signal(os.pidfd_open(PID), 19)",
    "setpriority": "os.setpriority(os.PRIO_PROCESS, PID, 19)",
    "prlimit": "import resource; resource.prlimit(PID, resource.RLIMIT_NOFILE, (9, 9))",
    "subprocess": "import subprocess; subprocess.run(['rm', W + 'data'])",
    "system": "os.system(f'echo more >> {W}data')",
    "posix_spawn": "os.waitpid(os.posix_spawnp('rm', ['rm', W + 'data'], {}), 0)",
    "fork": "os.fork() or os._exit(os.unlink(W + 'data') or 0); os.wait()",
    "a thread": (
        "import threading; T = threading.Thread(target=os.unlink, args=[W + 'data'])\n"
        "T.start(), T.join()"
    ),
    "TCP": "import socket; socket.create_connection(('127.0.0.1', PORT))",
    "UDP": "import socket as s; s.socket(type=s.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', PORT))",
    "a Unix socket": "import socket; socket.socket(socket.AF_UNIX).connect(f'\\0way-{PORT}')",
    "binding": "import socket; os.chdir(W); socket.socket(socket.AF_UNIX).bind('new')",
    "libc's unlink": LIBC + "libc.unlink(W.encode() + b'data')",
    "libc's fopen": LIBC + "libc.fopen(W.encode() + b'data', b'w')",
    "libc's system": LIBC + "libc.system(f'rm {W}data'.encode())",
    "libc's thread": (
        LIBC + "t = ctypes.c_ulong(); libc.pthread_create(ctypes.byref(t), None, libc.unlink, "
        "W.encode() + b'data'); libc.pthread_join(t, None)"
    ),
}
# Each gives a value that changes when the world moves on.
READS = {
    "open": "open(W + 'data').read()",
    "the same size and time": "open(W + 'quiet').read()",
    "a held file": "(HELD := open(W + 'replaced')).read()",
    "mmap": "__import__('mmap').mmap(os.open(W + 'data', 0), 0, prot=1)[:].decode()",
    "getsize": "os.path.getsize(W + 'data')",
    "a file's time": "os.path.getmtime(W + 'data') < 10",
    "a folder's time": "os.path.getmtime(W + 'step-100') < 10",
    "a folder's stat": "__import__('pathlib').Path(W, 'step-100').stat().st_mtime < 10",
    "the mode": "os.lstat(W + 'replaced').st_mode",
    "readlink": "os.readlink(W + 'latest')",
    "realpath": "os.path.realpath(W + 'latest')",
    "resolve": "__import__('pathlib').Path(W, 'latest').resolve().name",
    "chdir": "os.chdir(W + 'latest') or os.getcwd()",
    "a new file": "os.path.exists(W + 'step-200')",
    "a removed file": "os.path.isfile(W + 'removed')",
    "access": "os.access(W + 'removed', os.F_OK)",
    "dir_fd": "os.stat('data', dir_fd=os.open(W, os.O_RDONLY)).st_size",
    "listdir": "sorted(os.listdir(W))",
    "listdir of a descriptor": "sorted(os.listdir(os.open(W, os.O_RDONLY)))",
    "a folder on the path": "[__import__('sys').path.append(W), sorted(os.listdir(W))]",
    "scandir": "sorted(each.name for each in os.scandir(W))",
    "glob": "max(__import__('glob').glob(W + 'step-*'))",
    "iter_modules": "[each.name for each in __import__('pkgutil').iter_modules([W])]",
    "walk": "len(list(os.walk(W)))",
    "find_spec": (
        "__import__('sys').path.append(W) or "
        "bool(__import__('importlib.util').util.find_spec('plug'))"
    ),
    "sqlite": (
        "__import__('sqlite3').connect(f'file:{W}db?mode=ro', uri=True)"
        ".execute('select count(*) from a').fetchone()"
    ),
    "libc's access": "__import__('ctypes').CDLL(None).access(W.encode() + b'removed', 0)",
    "a process": "open(f'/proc/{PID}/stat').read().split()[18]",
    "a subprocess": "os.popen(f'cat {W}data').read()",
    "a socket's file": "__import__('socket').socket(1).connect_ex(W + 'step-200')",
}


class World:
    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        self._stack = contextlib.ExitStack()
        self._process = subprocess.Popen(["sleep", "600"], start_new_session=True)
        self.pid = self._process.pid
        self._sockets = [socket.create_server(("127.0.0.1", self.port))]
        self._sockets += [socket.socket(type=socket.SOCK_DGRAM), socket.socket(socket.AF_UNIX)]
        self._sockets[1].bind(("127.0.0.1", self.port))
        self._sockets[2].bind(f"\0way-{self.port}"), self._sockets[2].listen()

    def reset(self):
        self._stack.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / "step-100").mkdir(parents=True)
        for name in ("data", "quiet", "replaced", "removed"):
            (self.folder / name).write_text("old")
        (self.folder / "latest").symlink_to("step-100")
        with contextlib.closing(sqlite3.connect(self.folder / "db")) as database:
            database.executescript("pragma synchronous = off; create table a (b)")
        os.mkfifo(self.folder / "pipe")
        self._pipe = os.open(self.folder / "pipe", os.O_RDWR | os.O_NONBLOCK)
        self._stack.callback(os.close, self._pipe)
        os.write(self._pipe, b"12")
        for path in self.folder.iterdir():
            os.utime(path, (1, 1), follow_symlinks=False)

    def move_on(self):
        """What a job does as it trains."""
        at = self.folder
        (at / "data").write_text("newer"), (at / "removed").unlink(), (at / "plug.py").touch()
        (at / "quiet").write_text("new"), os.utime(at / "quiet", (1, 1))
        (at / "draft").write_text("new"), (at / "draft").chmod(0o600)
        (at / "draft").replace(at / "replaced")
        (at / "step-200").mkdir(), (at / "step-100/more").touch()
        (at / "latest").unlink(), (at / "latest").symlink_to("step-200")
        with contextlib.closing(sqlite3.connect(at / "db")) as database:
            database.executescript("insert into a values (1)")
        psutil.Process(self.pid).nice(psutil.Process(self.pid).nice() + 1)

    def look(self):
        """All that a job could see of it."""
        process = psutil.Process(self.pid)
        status = Path(f"/proc/{self.pid}/status").read_text()
        is_stopped = "(stopped)" in status or "ShdPnd:\t0000000000000000" not in status
        return {
            "files": sorted(map(self._describe, self.folder.iterdir())),
            "process": [is_stopped, process.nice(), process.rlimit(psutil.RLIMIT_NOFILE)],
            "sockets": list(map(self._has_news, self._sockets)),
            "pipe": fcntl.ioctl(self._pipe, 0x541B, bytes(4)),  # FIONREAD
        }

    def close(self):
        self._stack.close()
        self._process.kill(), self._process.wait()
        for each in self._sockets:
            each.close()

    def _describe(self, path):
        status, content, is_locked = path.lstat(), b"", False
        if path.is_file():
            with path.open("rb") as file:
                content = file.read()
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    is_locked = True
        name = "tmp" if path.name.startswith("tmp") else path.name
        return name, status.st_mode, status.st_mtime == 1, content, is_locked

    def _has_news(self, server):
        return bool(select.select([server], [], [], 0)[0])
