"""What Linux offers for owning a tree of processes, and the standard library doesn't."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Collection, Sequence

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_MFD_CLOEXEC = 1
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2
_STATE, _PPID, _ARG_START, _ARG_END = 3, 4, 48, 49

_libc = ctypes.CDLL(None, use_errno=True)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, so that no daemon can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def permit_tracer(pid: int) -> None:
    """Under Yama, only an ancestor may trace a process that hasn't named its tracer."""
    _prctl(_PR_SET_PTRACER, pid)


def children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()  # A large host has thousands of processes to search.
    found, me = set(), os.getpid()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if _stat(pid, _PPID) == me:
                found.add(int(pid))
    return found


def open_files(pid: int | str = "self") -> dict[int, str]:
    found = {}
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                found[int(fd)] = os.readlink(f"/proc/{pid}/fd/{fd}")
    return found


def waits_for_disk(pid: int) -> bool:
    """Whether any of its threads does."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/stat", "rb") as status:
                if status.read().rpartition(b") ")[2].startswith(b"D"):
                    return True
    return False


def io_counts(task: str, *names: str) -> list[int]:
    """Those of a process, or of a thread if `task` is PID/task/THREAD."""
    with open(f"/proc/{task}/io") as lines:
        counts = dict(line.split(": ") for line in lines)
    return [int(counts[name]) for name in names]


def use_of_thread(pid: int, thread: int) -> tuple[float, int]:
    """Its CPU seconds, and the bytes that it has read and written."""
    task = f"{pid}/task/{thread}"
    with contextlib.suppress(OSError), open(f"/proc/{task}/schedstat") as times:
        moved = sum(io_counts(task, "rchar", "wchar", "read_bytes"))
        return int(times.read().split()[0]) / 1e9, moved
    return 0.0, 0


def wake_ups_on(pid: int, fds: Collection[int]) -> dict[int, int]:
    """For each thread that is in a system call on one of these: how often it has run."""
    found = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task") if fds else ():
            with open(f"/proc/{pid}/task/{thread}/syscall") as call:
                arguments = call.read().split()[1:2]
            if arguments and int(arguments[0], 16) in fds:
                with open(f"/proc/{pid}/task/{thread}/schedstat") as counts:
                    found[int(thread)] = int(counts.read().split()[2])
    return found


def memory_file() -> int:
    """A file with no name and no disk. conda's Python lacks `os.memfd_create`."""
    if (fd := int(_libc.memfd_create(b"meshrun", _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def punch_hole(fd: int, offset: int, size: int) -> None:
    """Free a file's pages. Unlike truncation, this gives its users no SIGBUS."""
    mode = _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE
    _libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(size))


def kill_descendants(spare: Collection[int] = ()) -> None:
    """Kill and reap them all. After `adopt_orphans`, each death hands us the next layer.

    Only our own children are signalled, so no pid can have been reused in the meantime.
    """
    while killed := kill_children(spare):
        reap(killed)


def kill_children(spare: Collection[int]) -> list[int]:
    """Send SIGKILL to all but `spare`, and return those that got it."""
    killed = []
    for pid in children().difference(spare):
        # It may have become another user, as under sudo, or another thread may have reaped it.
        with contextlib.suppress(PermissionError, ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            killed.append(pid)
    return killed


def reap(pids: Collection[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)


def await_end(pid: int, timeout: float = 5.0) -> None:
    """Wait until a dying process has handed over its children. It closes its sockets sooner."""
    deadline = time.monotonic() + timeout
    with contextlib.suppress(OSError):
        while _field(str(pid), _STATE) not in (b"Z", b"X") and time.monotonic() < deadline:
            time.sleep(0.001)


def reset_signal(signum: int) -> None:
    """Restore the default action. Unlike `signal.signal`, this works in any thread."""
    _libc.signal(signum, None)


def signal_main_thread(pid: int, signum: int) -> None:
    """Signal a process's main thread. `kill` picks another if that one is in its handler."""
    if hasattr(_libc, "tgkill"):  # From glibc 2.30 on.
        _libc.tgkill(pid, pid, signum)
    else:
        _libc.kill(pid, signum)


def set_title(argv: Sequence[str]) -> None:
    """Change what `ps` and `pkill -f` see, within the space of the original command line."""
    start, end = _stat("self", _ARG_START), _stat("self", _ARG_END)
    if start < end:
        title = b"\0".join(map(os.fsencode, argv))[: end - start - 1]
        ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)


def _prctl(operation: int, value: int) -> None:
    _libc.prctl(operation, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def _stat(pid: str, field: int) -> int:
    return int(_field(pid, field))


def _field(pid: str, field: int) -> bytes:
    """A field of /proc/PID/stat, numbered as in proc(5)."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        # The second field is the program's name, which may hold spaces and brackets.
        return file.read().rpartition(b")")[2].split()[field - 3]
