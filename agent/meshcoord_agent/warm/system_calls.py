"""The system calls that a standby may make. Any that isn't here ends it."""

from __future__ import annotations

import contextlib
import enum
import fcntl
import os
import shutil
import signal
import socket
import stat
import termios
import time
from collections.abc import Iterable, Sequence

from meshcoord_agent.warm import files

# Each name has its number on x86-64.
_WITHIN_THE_PROCESS = """
    arch_prctl:158 brk:12 clock_getres:229 epoll_create1:291 eventfd2:290 fstat:5 futex:202
    get_mempolicy:239 getcpu:309 getcwd:79 getegid:108 geteuid:107 getgid:104 getgroups:115
    getpeername:52 getpid:39 getppid:110 getrandom:318 getrlimit:97 getrusage:98 getsockname:51
    getsockopt:55 gettid:186 getuid:102 madvise:28 mbind:237 membarrier:324 mmap:9 mprotect:10
    mremap:25 munmap:11 pipe:22 pipe2:293 rt_sigaction:13 rt_sigprocmask:14 rt_sigreturn:15
    sched_get_priority_max:146 sched_get_priority_min:147 sched_getaffinity:204 sched_yield:24
    sigaltstack:131 socket:41 socketpair:53 sysinfo:99 umask:95 uname:63
"""
# These can reach only what the calls below have let it open.
_ON_A_DESCRIPTOR = """
    close:3 epoll_ctl:233 lseek:8 pread64:17 read:0 readv:19 setsockopt:54 write:1 writev:20
"""
_JUDGED = """
    access:21 bind:49 chdir:80 clock_gettime:228 clock_nanosleep:230 clone:56 clone3:435
    connect:42 dup:32 faccessat:269 faccessat2:439 fcntl:72 getdents64:217 ioctl:16 link:86
    linkat:265 lstat:6 mkdir:83 mkdirat:258 newfstatat:262 open:2 openat:257 poll:7 ppoll:271
    prlimit64:302 readlink:89 readlinkat:267 rmdir:84 sched_setaffinity:203 setitimer:38 stat:4
    statx:332 symlink:88 symlinkat:266 unlink:87 unlinkat:263
"""
# Only so that a message can name them.
_REFUSED = """
    dup2:33 dup3:292 exit_group:231 kill:62 listen:50 rename:82 renameat:264 tgkill:234 vfork:58
"""
_CWD = -100
_CLONE_THREAD = 0x10000
_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
# The last is TCGETS2, with which a new glibc asks whether a file is a terminal.
_PLAIN_IOCTLS = (termios.TCGETS, termios.TIOCGWINSZ, termios.FIOCLEX, termios.FIONBIO, 0x802C542A)
_NOTE = "/dev/null/meshcoord/"
# Python's own locks read the first of these. None of them tells the time of day.
_STOPWATCHES = (time.CLOCK_MONOTONIC, time.CLOCK_PROCESS_CPUTIME_ID, time.CLOCK_THREAD_CPUTIME_ID)

_TABLE = _WITHIN_THE_PROCESS + _ON_A_DESCRIPTOR + _JUDGED + _REFUSED
NUMBERS = {name: int(number) for name, number in (entry.split(":") for entry in _TABLE.split())}
NAMES = {number: name for name, number in NUMBERS.items()}
_FREE = {number for number, name in NAMES.items() if f" {name}:" in _WITHIN_THE_PROCESS}


class Note(str, enum.Enum):
    """What a standby tells its tracer, as the path in a call that can only fail."""

    # Its calls are to be judged from now on, or not until the end of one of Python's probes.
    WATCH, PROBE = "w", "s"
    END = "e"
    # The place that the opening has reached.
    PLACE = "p"
    # A temporary file or folder that it is about to make.
    OWN = "o"
    # A folder whose listing it has noted itself.
    LISTED = "l"
    # Its next stat() is made for the times, which for a folder are otherwise ignored.
    TIMES = "m"
    # The module that is running. Only a known library may start threads, which aren't traced.
    KNOWN, UNKNOWN = "k", "u"
    # A reason to end it.
    REFUSE = "r"


def tell_tracer(note: Note, text: str = "") -> None:
    os.access(_NOTE + note.value + text, os.F_OK)


def remove_all(temporary_files: Iterable[str]) -> None:
    for path in temporary_files:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.remove(path)


class Judge:
    """The tracer's account of one standby."""

    def __init__(self, pid: int, agent: socket.socket, place: str) -> None:
        self.files, self.place, self.running = files.Files(), place, ""
        self.own: list[str] = []
        self.has_ended = False
        self._pid, self._agent = pid, agent.fileno()
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._listed: set[str] = set()
        self._is_watching = self._wants_times = self.is_known = False

    def objection(self, number: int, arguments: Sequence[int]) -> str | None:
        if number in _FREE:
            return None
        name = NAMES.get(number, f"number {number}")
        try:
            why = self._judge(name, arguments)
        except OSError:  # It has given a bad address or descriptor.
            why = f"it makes the system call {name}"
        return why if self._is_watching else None

    def _judge(self, name: str, given: Sequence[int]) -> str | None:
        fd = _as_int(given[0])
        # From here on, a call with a path has its folder's descriptor first.
        if name in ("open", "stat", "lstat", "access", "readlink", "chdir", "mkdir", "unlink"):
            given = [_CWD, *given]
        match name:
            case _ if f" {name}:" in _ON_A_DESCRIPTOR:
                # The output is held in a file, which unlike a worker's pipe can seek.
                is_unlike = name == "close" or (name == "lseek" and not self.is_known)
                is_foreign = fd in (0, self._agent) or (is_unlike and fd <= 2)
                return "it uses a standard stream" if is_foreign else None
            case "dup" | "fcntl" if name == "dup" or given[1] in (0, fcntl.F_DUPFD_CLOEXEC):
                return "it copies a standard stream" if fd <= 2 else None
            case "fcntl" if given[1] in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL):
                return None
            case "ioctl" if given[1] in _PLAIN_IOCTLS and (fd or given[1] != termios.FIONBIO):
                return None
            case "open" | "openat":
                return self._open(self._path(*given[:2]), given[2])
            case "access" | "faccessat" | "faccessat2" if self._text(given[1]).startswith(_NOTE):
                return self._on_note(self._text(given[1]).removeprefix(_NOTE))
            case "access" | "faccessat" | "faccessat2" | "readlink" | "readlinkat" | "chdir":
                return self._read(self._path(*given[:2]))
            case "stat" | "lstat" | "newfstatat" | "statx":
                aspect, self._wants_times = files.TIME if self._wants_times else "", False
                return self._read(self._path(*given[:2]), aspect) if self._text(given[1]) else None
            case "getdents64":
                folder = os.readlink(f"/proc/{self._pid}/fd/{fd}")
                return None if folder in self._listed else self._read(folder, files.LISTING)
            case "mkdir" | "mkdirat" if os.path.lexists(path := self._path(*given[:2])):
                return self._read(path)
            case "mkdir" | "mkdirat" | "unlink" | "unlinkat":
                return self._change(self._path(*given[:2]))
            case "rmdir" | "symlink":
                return self._change(self._path(_CWD, given[0] if name == "rmdir" else given[1]))
            case "symlinkat":
                return self._change(self._path(*given[1:3]))
            case "link" | "linkat":
                pairs = given[:4] if name == "linkat" else [_CWD, given[0], _CWD, given[1]]
                return self._change(self._path(*pairs[:2])) or self._change(self._path(*pairs[2:]))
            case "clone" | "clone3" | "vfork":
                flags = _number(self._bytes(given[0], 8)) if name == "clone3" else given[0]
                if name == "vfork" or not flags & _CLONE_THREAD:
                    return "it starts a process"
                return None if self.is_known else "it starts a thread"
            case "bind" | "connect":
                return self._use_address(name, self._bytes(given[1], min(given[2], 128)))
            case "poll" | "ppoll" if _as_int(_number(self._bytes(given[0], 4))) == self._agent:
                return None
            case "prlimit64" | "sched_setaffinity" if fd in (0, self._pid):
                return None
            case "clock_gettime":
                return None if self.is_known or fd in _STOPWATCHES else "it reads the clock"
            case "clock_nanosleep" if self.is_known:  # MKL sleeps for 0 s.
                return None
            case "setitimer" if fd == signal.ITIMER_VIRTUAL:
                return None
        return f"it makes the system call {name}"

    def _open(self, path: str, flags: int) -> str | None:
        if flags & _WRITING and path != os.devnull:
            return self._change(os.path.realpath(path))
        if files.is_ignored(path) or not os.path.exists(path):
            return self._read(path)
        status = os.stat(path)
        is_large = status.st_size > files.MOST_DATA_BYTES and not files.is_installed(path)
        if is_large or not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return f"it opens {path}"
        return self._read(path)

    def _read(self, path: str, aspect: str = "") -> str | None:
        if files.is_ignored(path) or self._is_own(path):
            return None
        if self.is_known and path.startswith("/proc/self/"):
            return None
        if path.startswith(("/proc/self/", "/proc/thread-self", "/dev/fd", "/dev/std")):
            return f"it reads {path}"
        self.files.note(path + aspect, self.place)
        return None

    def _change(self, path: str) -> str | None:
        folder, name = os.path.split(path)
        is_own = self._is_own(os.path.join(os.path.realpath(folder), name))
        return None if is_own and name != ".." else f"it changes {path}"

    def _use_address(self, name: str, address: bytes) -> str | None:
        """urllib3 binds to any port to see whether there is IPv6, and glibc looks for nscd."""
        family, path = _number(address[:2]), os.fsdecode(address[2:].partition(b"\0")[0])
        if name == "bind" and family in (socket.AF_INET, socket.AF_INET6):
            return "it takes a port" if any(address[2:4]) else None
        if name == "connect" and family == socket.AF_UNIX and path.startswith("/"):
            return f"it connects to {path}" if os.path.lexists(path) else self._read(path)
        return "it uses the network"

    def _on_note(self, note: str) -> str | None:
        kind, text = Note(note[0]), note[1:]
        match kind:
            case Note.WATCH | Note.PROBE:
                self._is_watching = kind is Note.WATCH
            case Note.END:
                self.has_ended = True
            case Note.PLACE:
                self.place = text
            case Note.OWN if not os.path.lexists(text):
                self.own += {text, os.path.realpath(text)}
            case Note.LISTED:
                self._listed.add(text)
            case Note.TIMES:
                self._wants_times = True
            case Note.KNOWN | Note.UNKNOWN:
                self.running, self.is_known = text, kind is Note.KNOWN
            case Note.REFUSE:
                return text
        return None

    def _is_own(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{own}/") for own in self.own)

    def _path(self, folder: int, address: int) -> str:
        if not (path := self._text(address)).startswith("/"):
            link = "cwd" if _as_int(folder) == _CWD else f"fd/{_as_int(folder)}"
            path = os.path.join(os.readlink(f"/proc/{self._pid}/{link}"), path)
        is_ours = f"{path}/".startswith(ours := f"/proc/{self._pid}/")
        return f"/proc/self/{path[len(ours) :]}".rstrip("/") if is_ours else path

    def _text(self, address: int) -> str:
        return os.fsdecode(self._bytes(address, 4096).partition(b"\0")[0])

    def _bytes(self, address: int, count: int) -> bytes:
        return os.pread(self._memory, count, address)


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _as_int(register: int) -> int:
    """A C `int`, whose register may hold anything above its 32 bits."""
    return (register + 2**31) % 2**32 - 2**31
