"""How a worker failed: from its own report, or else from its exit status and last output."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshcoord_agent.core.diagnosis import tracebacks
from meshcoord_agent.core.diagnosis.known_errors import (
    FAR_END,
    MISMATCH,
    TIMEOUT,
    Fault,
    find_known_error,
)
from meshcoord_agent.core.events import OutputCollected, Raised
from meshcoord_protocol.errors import exit_code_for_signal
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.text import indented_line, one_line

# Colours, and the prefix that torch.distributed puts on each line of a traceback.
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\[rank[0-9]+\]: ?", re.MULTILINE)
# Python's, with the line of source that follows it, and C++'s.
_WARNING = re.compile(r"^(.*:\d+: \w*Warning: .*(\n  \S.*)?|:?\[W\d+ .*)\n?", re.MULTILINE)
# What C++ says as it ends a process. Other lines may be of errors that were handled.
_FATAL = re.compile(
    r"^(?:\s*what\(\):|.*terminated with exception:|\[?F\d{4} |.* by GPU node-"
    r"|.*(?:Aborting process|nccl hit async error) on rank ).*",
    re.MULTILINE,
)
# torch's first line says only which kind of error NCCL has had.
_NCCLS_OWN_WORDS = re.compile(r"^(?:Last error:\n|NCCL Last Error: )(.+)", re.MULTILINE)
_BEFORE_THE_ERROR = re.compile(
    r".*(what\(\):|terminated with exception:|(?=Aborting process on rank ))|\[?[EF]\d{4} [^\]]*\]"
)
_NATIVE_FRAME = re.compile(r"^(frame #\d|Exception raised from |\s+@ +0x).*\n?", re.MULTILINE)
# A worker may have got over the loss of a peer that is further back than this.
_RECENT_CHARACTERS = 2**14
_DEVICE_FAULTS = (Fault.HARDWARE, Fault.SCRIPT, Fault.LINK)
# A traceback with more output than this after it was probably handled.
_MOST_LINES_AFTER = 30
_KILLED_CHILD = re.compile(r"DataLoader worker .* (killed by signal: Killed|exited unexpectedly)")
_MOST_STDOUT_LINES, _MOST_STDERR_LINES = 5, 10


@dataclass(frozen=True)
class Diagnosis:
    kind: FailureKind
    detail: str
    exit_code: int
    lost_peer: bool = False
    # The worker's last lines.
    output: tuple[str, ...] = ()
    cut_short: bool = False
    hardware: bool = False
    is_permanent: bool = False
    is_io: bool = False
    timed_out: bool = False
    is_mismatch: bool = False
    far_end: str = ""

    @property
    def could_be_oom(self) -> bool:
        """Whether SIGKILL ended the worker, a wrapper's child or a data loader's process."""
        killed = self.exit_code == exit_code_for_signal(signal.SIGKILL)
        return killed or bool(_KILLED_CHILD.search(self.detail))


def explain_exit(
    status: int, output: OutputCollected, raised: Raised | None, has_ended_quietly: bool = False
) -> Diagnosis:
    """A diagnosis with the lines that show it. `raised` is what the worker itself reported."""
    raised = raised or output.recorded
    if has_ended_quietly and not raised and status > 0:  # So any traceback was handled.
        raised = Raised(f"code {status}", status, is_exit=True)
    how = diagnose(status, output.stderr, raised)
    errors = how.output
    # SIGKILL gives a process no time to speak, so what it has said is about something else.
    if not errors and how.exit_code != exit_code_for_signal(signal.SIGKILL):
        errors = _lines(_WARNING.sub("", _plain(output.stderr)))[-_MOST_STDERR_LINES:]
    if how.could_be_oom and output.saw_oom_kill:
        how = Diagnosis(FailureKind.OOM, "the kernel killed it", how.exit_code)
    return replace(how, output=(*_lines(_plain(output.stdout))[-_MOST_STDOUT_LINES:], *errors))


def behind_shell(status: int) -> int:
    """The status of a shell's child. For one that a signal has ended, the shell adds 128."""
    return 128 - status if 128 < status < 128 + signal.SIGRTMIN else status


def explain_cut_short(why: str) -> Diagnosis:
    code = exit_code_for_signal(signal.SIGKILL)
    return Diagnosis(FailureKind.SIGNAL, f"SIGKILL {why}", code, cut_short=True)


def diagnose(status: int, stderr: bytes, raised: Raised | None = None) -> Diagnosis:
    """How a worker failed. `status` is an exit code, or minus the number of a signal."""
    text = _plain(stderr)
    # A signal that comes after the script has failed is from its teardown.
    if raised and (raised.exit_code == status or (raised.is_uncaught and status < 0)):
        return from_report(raised, text)
    if status == 1 and (chain := tracebacks.last_chain(text)):
        # The later lines of a long message are mostly indented, and later output mostly isn't.
        message = tracebacks.parse(chain)[-1].message
        if 0 < sum(not line[0].isspace() for line in message) <= _MOST_LINES_AFTER:
            return _exception(chain, "", text)
    if status >= 0:
        return _with_last_words(Diagnosis(FailureKind.EXIT, f"code {status}", status), text)
    name, code = signal_name(-status), exit_code_for_signal(-status)
    return _with_last_words(Diagnosis(FailureKind.SIGNAL, name, code), text)


def from_report(raised: Raised, stderr: str = "") -> Diagnosis:
    if not raised.is_exit:
        how = _exception(_undecorated(raised.traceback) or raised.detail, raised.detail, stderr)
        return replace(how, is_permanent=raised.is_permanent, is_io=raised.is_io)
    how = Diagnosis(FailureKind.EXIT, one_line(raised.detail), raised.exit_code)
    return _with_last_words(how, stderr)


def _with_last_words(how: Diagnosis, stderr: str) -> Diagnosis:
    """Add what C++ has said. An error in one of its threads ends the process with no traceback."""
    if how.exit_code not in (1, exit_code_for_signal(signal.SIGABRT)):
        return how
    recent = stderr[-_RECENT_CHARACTERS:]
    if fatal := _FATAL.findall(recent):
        fault, line = find_known_error("\n".join([*fatal, *_NCCLS_OWN_WORDS.findall(recent)]))
        return _attributed(_adding(how, line or fatal[-1]), fault)
    fault, line = find_known_error(recent, [Fault.PEER])
    return _attributed(_adding(how, line), fault)


def _exception(chain: str, first_line: str, stderr: str) -> Diagnosis:
    """Any exception of the chain may show the fault, or be only the result of a device's error."""
    sections = tracebacks.parse(chain)
    outer = tracebacks.outermost(sections, first_line)
    shown = tracebacks.abridged(sections, outer)
    if own := _before_losing_a_peer(sections):
        sections, outer = own, tracebacks.outermost(own)
    line = tracebacks.headline(sections, outer)
    how = Diagnosis(FailureKind.EXCEPTION, one_line(line), 1, output=_lines("\n".join(shown)))
    messages = "\n".join(line for each in sections for line in each.message)
    fault, its_line = find_known_error(messages)
    if fault in (None, Fault.PEER):
        fatal = "\n".join(_FATAL.findall(stderr[-_RECENT_CHARACTERS:]))
        deeper, deeper_line = find_known_error(fatal, _DEVICE_FAULTS)
        fault = deeper or fault
        its_line = deeper_line or "".join(_NCCLS_OWN_WORDS.findall(messages)[:1])
    return _attributed(how if its_line in line else _adding(how, its_line), fault)


def _before_losing_a_peer(sections: Sequence[tracebacks.Section]) -> Sequence[tracebacks.Section]:
    """The script's own exceptions, if it lost a peer only as it unwound, as in a last barrier."""
    for index, section in enumerate(sections):
        if find_known_error("\n".join(section.message), [Fault.PEER])[0]:
            own = tracebacks.being_handled(sections, index)
            # Training goes on inside such a handler, as when a loader begins its next epoch.
            return () if own and own[-1].summary.startswith("StopIteration") else own
    return ()


def _adding(how: Diagnosis, line: str) -> Diagnosis:
    error = _BEFORE_THE_ERROR.sub("", line).strip()
    # Of a long detail, it is the end that would be cut.
    return replace(how, detail=one_line(f"{how.detail[:200]}: {error}")) if error else how


def _attributed(how: Diagnosis, fault: Fault | None) -> Diagnosis:
    lost_peer, hardware = fault in (Fault.PEER, Fault.LINK), fault in (Fault.HARDWARE, Fault.LINK)
    timed_out = lost_peer and bool(TIMEOUT.search(how.detail))
    how = replace(
        how,
        is_mismatch=bool(MISMATCH.search(how.detail)),
        far_end="".join(FAR_END.findall(how.detail)[:1]),
    )
    return replace(how, lost_peer=lost_peer, hardware=hardware, timed_out=timed_out)


def _lines(text: str) -> tuple[str, ...]:
    # Of a progress bar, only its last state.
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return tuple(indented_line(line.expandtabs(4)) for line in lines if line)


def _plain(output: bytes) -> str:
    return _undecorated(output.decode(errors="replace"))


def _undecorated(text: str) -> str:
    return _NATIVE_FRAME.sub("", _DECORATION.sub("", text))


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"
