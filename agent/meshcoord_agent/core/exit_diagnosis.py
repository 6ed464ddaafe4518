"""How a worker failed, told from its exit status and last output, so the script needn't help."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from meshcoord_protocol.errors import exit_code_for_signal
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.text import indented_line, one_line
from meshcoord_protocol.worker import Raised

# Colours, and the prefix that torch.distributed puts on each line of a traceback.
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\[rank[0-9]+\]: ?", re.MULTILINE)
_EXCEPTION = re.compile(
    r"^Traceback \(most recent call last\):\n(?:[ \t].*\n|\n)*(\w.*)", re.MULTILINE
)
# The heading of a traceback from a finalizer, which ended nothing.
_IGNORED = re.compile(r"^Exception ignored .*\nTraceback ", re.MULTILINE)
_LOST_PEER = re.compile(
    r"Connection closed by peer \[|/gloo/transport/|Gloo connectFullMesh failed"
    r"|DistNetworkError|DistStoreError|ncclRemoteError|remote process exited"
    r"|collective operation timeout|BarrierTimeout|DecisionFailed"
    r"|JAX distributed service detected fatal errors"
)
# A traceback with more output than this after it was probably handled.
_MOST_LINES_AFTER = 30
_KILLED_CHILD = re.compile(r"DataLoader worker .* (killed by signal: Killed|exited unexpectedly)")
_MOST_STDOUT_LINES, _MOST_STDERR_LINES, _MOST_TRACEBACK_LINES = 5, 10, 24


@dataclass(frozen=True)
class Diagnosis:
    kind: FailureKind
    detail: str
    exit_code: int
    lost_peer: bool = False

    @property
    def could_be_oom(self) -> bool:
        """The kernel kills with SIGKILL. That may have hit a wrapper's child, or a data loader."""
        killed = self.exit_code == exit_code_for_signal(signal.SIGKILL)
        return killed or bool(_KILLED_CHILD.search(self.detail))


def diagnose(status: int, last_words: bytes, raised: Raised | None = None) -> Diagnosis:
    """`status` is an exit code, or minus the number of a signal."""
    text = _plain(last_words)
    # C++ that loses a peer in a thread of its own ends the process, with no traceback.
    ended_by_peer = status in (1, -signal.SIGABRT) and bool(_LOST_PEER.search(text[-16384:]))
    if status < 0:
        name, code = signal_name(-status), exit_code_for_signal(-status)
        return Diagnosis(FailureKind.SIGNAL, name, code, ended_by_peer)
    if raised and raised.exit_code == status:
        return from_report(raised)
    *_, last = None, *_EXCEPTION.finditer(_IGNORED.sub("", text))
    if status == 1 and last and last.string.count("\n", last.end()) <= _MOST_LINES_AFTER:
        return _exception(last[1])
    return Diagnosis(FailureKind.EXIT, f"code {status}", status, ended_by_peer)


def from_report(raised: Raised) -> Diagnosis:
    if raised.is_exit:
        return Diagnosis(FailureKind.EXIT, f"code {raised.exit_code}", raised.exit_code)
    return _exception(raised.detail)


def last_lines(stdout: bytes, stderr: bytes, kind: FailureKind) -> tuple[str, ...]:
    """The end of each stream, with as much of a traceback as fits on a screen."""
    errors = _plain(stderr)
    *_, last = None, *_EXCEPTION.finditer(_IGNORED.sub("", errors))
    if kind is FailureKind.EXCEPTION and last:
        told = _lines(last.string[last.start() :])
        shown = _lines(last[0])[-_MOST_TRACEBACK_LINES:] + told[len(_lines(last[0])) :][:3]
    else:
        shown = _lines(errors)[-_MOST_STDERR_LINES:]
    return (*_lines(_plain(stdout))[-_MOST_STDOUT_LINES:], *shown)


def _lines(text: str) -> list[str]:
    # Of a progress bar, only its last state.
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return [indented_line(line) for line in lines if line]


def _plain(output: bytes) -> str:
    return _DECORATION.sub("", output.decode(errors="replace"))


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def _exception(line: str) -> Diagnosis:
    return Diagnosis(FailureKind.EXCEPTION, one_line(line), 1, bool(_LOST_PEER.search(line)))
