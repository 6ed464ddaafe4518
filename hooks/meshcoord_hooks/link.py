"""The hooks' connections to the agent, whose `workers/hook_server.py` is the other end.

A message is a dict in `marshal`'s form, after its length. Unlike JSON, that needs no import. The
first message says what the connection is for. Nothing that the script does depends on any of them.
"""

from __future__ import annotations

import _socket
import _thread
import fcntl
import marshal
import os

from meshcoord_hooks.hints import Any

# Holds "SOCKET:LOCAL_RANK". A variable passes through any wrapper script; a descriptor may not.
AGENT_VARIABLE = "MESHCOORD_AGENT"
NO_MONITOR, IS_JAX_JOB = "MESHCOORD_AGENT_NO_MONITOR", "MESHCOORD_AGENT_IS_JAX_JOB"
KEEPS_EXECUTABLES = "MESHCOORD_AGENT_KEEPS_EXECUTABLES"
SNAPSHOTS = "MESHCOORD_AGENT_SNAPSHOTS"
SOCKET_SUFFIX = "-hooks"
HEADER_BYTES = 4
# SIGURG asks for a stack. By default it is ignored, so asking a process with no hooks does no harm.
STACK_SIGNAL = 23
# Out of the way of scripts that count on the low descriptors.
_LOWEST_FD = 200


def find_agent(environment: Any = os.environ) -> tuple[str, int] | None:
    """The name of the agent's socket and our local rank, if an agent started this process."""
    name, _, local_rank = environment.get(AGENT_VARIABLE, "").rpartition(":")
    return (name, int(local_rank)) if name and local_rank.isdecimal() else None


def frame(**message: object) -> bytes:
    data = marshal.dumps(message, 4)
    return len(data).to_bytes(HEADER_BYTES, "big") + data


def dial(agent: tuple[str, int], purpose: str, timeout: float | None) -> _socket.socket:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(f"\0{agent[0]}{SOCKET_SUFFIX}")
        connection.sendall(frame(purpose=purpose, local_rank=agent[1]))
    except OSError:
        connection.close()
        raise
    return connection


class Connection:
    """One that lasts. It does nothing until it is opened, or in a fork."""

    def __init__(self) -> None:
        self.fd = self.pid = -1
        self.agent: tuple[str, int] | None = None
        self._unsent: list[bytes] = []
        self._sending = _thread.allocate_lock()

    def open(self, purpose: str) -> bool:
        if not (agent := find_agent()):
            return False
        try:
            connection = dial(agent, purpose, timeout=0)
            connection.setblocking(True)
            self.fd = fcntl.fcntl(connection.fileno(), fcntl.F_DUPFD_CLOEXEC, _LOWEST_FD)
            connection.close()
        except OSError:
            return False
        self._identity, self.pid, self.agent = os.fstat(self.fd), os.getpid(), agent
        return True

    def is_open(self) -> bool:
        """The script may have closed it, and opened a file that got its number."""
        try:
            return os.getpid() == self.pid and os.path.samestat(os.fstat(self.fd), self._identity)
        except TimeoutError:  # From the script's handler of a signal.
            raise
        except OSError:
            return False

    def send(self, **message: object) -> None:
        """A thread or a signal's handler that interrupts a message leaves its own to follow."""
        if self.is_open():
            self._unsent.append(frame(**message))
        while self._unsent and self._sending.acquire(False):
            try:
                data = self._unsent.pop(0)
                while data and self.is_open():
                    data = data[os.write(self.fd, data) :]
            except (ConnectionError, IndexError):
                pass
            finally:
                self._sending.release()

    def receive(self) -> dict[str, Any] | None:
        """The agent's next message, all of which are short. None once the connection has ended."""
        try:
            length = int.from_bytes(os.read(self.fd, HEADER_BYTES), "big") if self.is_open() else 0
            return marshal.loads(os.read(self.fd, length)) if length else None
        except OSError:
            return None


# For how the script ends, its handling of SIGTERM, and the features that are off.
news = Connection()
# For what faulthandler writes.
stack = Connection()
