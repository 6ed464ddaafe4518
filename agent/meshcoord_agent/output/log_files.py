"""Workers' log files and error files, laid out as torchrun does it:

LOG_DIR/RUN_RANDOM/attempt_GENERATION/LOCAL_RANK/{stdout.log,stderr.log,error.json}

What is saved of a stall goes beside them, in attempt_GENERATION/stall.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import Template

from meshcoord_agent.core.events import Raised
from meshcoord_agent.output.agent_log import LogFunction
from meshcoord_agent.output.old_folders import make_in_place_of_oldest
from meshcoord_agent.output.tee import StreamTee
from meshcoord_common import private_files
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Outcome, Phase
from meshcoord_protocol.text import one_line

ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_PREFIX_TEMPLATE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"
_STALLS_KEPT = 3
_STREAMS = {"stdout": 1, "stderr": 2}


@dataclass(frozen=True)
class LogFlags:
    """The flags of these names."""

    log_dir: str | None
    redirects: Mapping[int | None, int] | None
    tee: Mapping[int | None, int] | None
    local_ranks_filter: frozenset[int] | None
    duplicate_stdout_filters: Sequence[str] | None
    duplicate_stderr_filters: Sequence[str] | None
    role: str


@dataclass(frozen=True)
class WorkerLogs:
    error_file: Path | None = None
    # For stdout and stderr, unless both just go to the console.
    tees: Sequence[StreamTee] = ()
    # Where its output is saved, if it is.
    files: str = ""


class LogFiles:
    def __init__(self, flags: LogFlags) -> None:
        self._flags = flags
        self._root: Path | None = None
        self._run: Path | None = None
        self._stalls: Path | None = None
        self._stalled: list[int] = []
        self._has_complained = False
        wants_files = any(
            which for given in (flags.redirects, flags.tee) for which in (given or {}).values()
        )
        self._is_scratch = not flags.log_dir and not wants_files
        if flags.log_dir == os.devnull:
            return
        try:
            self._root = Path(flags.log_dir or tempfile.mkdtemp(prefix="meshrun-")).absolute()
            private_files.make_folder(self._root)
            tempfile.TemporaryFile(dir=self._root).close()
        except OSError as error:
            self._root = None
            if not self._is_scratch:
                raise UsageError(
                    f"can't write logs in {flags.log_dir or 'a temporary folder'}: "
                    f"{error.strerror}. Choose another --log-dir."
                ) from None

    def for_worker(
        self, run: str, generation: int, rank: int, local_rank: int, say: LogFunction
    ) -> WorkerLogs:
        if local_rank == 0:
            self._has_complained = False
        flags, folder = self._flags, self._folder(run, generation, local_rank, say)
        template = Template(os.environ.get(_PREFIX_TEMPLATE) or "[${role_name}${local_rank}]:")
        prefix = template.safe_substitute(role_name=flags.role, rank=rank, local_rank=local_rank)
        is_wanted = not flags.local_ranks_filter or local_rank in flags.local_ranks_filter
        redirected, teed = (
            given.get(local_rank, given.get(None, 0)) if given else 0
            for given in (flags.redirects, flags.tee)
        )
        tees = [
            StreamTee(
                file=folder / f"{name}.log" if folder and (redirected | teed) & bit else None,
                is_shown=is_wanted and bool(teed & bit or not redirected & bit),
                prefix=os.fsencode(prefix) if teed & bit else b"",
                filters=getattr(flags, f"duplicate_{name}_filters") if teed & bit else None,
                matches=folder and folder.parent / f"filtered_{name}.log",
                on_error=partial(self._complain, say),
            )
            for name, bit in _STREAMS.items()
            if redirected or teed or not is_wanted
        ]
        saved = {1: "stdout.log", 2: "stderr.log", 3: "std{out,err}.log"}.get(redirected | teed)
        files = one_line(str(folder / saved)) if folder and saved else ""
        return WorkerLogs(folder and folder / "error.json", tees, files)

    def for_stall(self, generation: int) -> Path:
        """A folder that outlasts the agent. Raises OSError if there can be none."""
        if not (root := None if self._is_scratch else self._run):
            root = self._stalls = self._stalls or make_in_place_of_oldest("meshrun-stall-")
            self._stalled = sorted({*self._stalled, generation})
            while len(self._stalled) > _STALLS_KEPT:
                shutil.rmtree(root / f"attempt_{self._stalled.pop(0)}", ignore_errors=True)
        private_files.make_folder(folder := root / f"attempt_{generation}" / "stall")
        return folder

    def close(self) -> None:
        if self._root and self._is_scratch:
            shutil.rmtree(self._root, ignore_errors=True)

    def _folder(self, run: str, generation: int, local_rank: int, say: LogFunction) -> Path | None:
        if not self._root:
            return None
        try:
            if not self._run:
                self._run = Path(
                    tempfile.mkdtemp(prefix=f"{run.replace('/', '_')}_", dir=self._root)
                )
                if not self._is_scratch and not self._flags.log_dir:
                    say(f"logs go to {self._run}", is_routine=True)
            if self._is_scratch and local_rank == 0:
                for earlier in self._run.glob("*"):
                    shutil.rmtree(earlier, ignore_errors=True)
            folder = self._run / f"attempt_{generation}" / str(local_rank)
            private_files.make_folder(folder)
        except OSError as error:
            self._complain(say, error)
            return None
        return folder

    def _complain(self, say: LogFunction, error: OSError) -> None:
        """Once in each generation."""
        if not self._is_scratch and not self._has_complained:
            self._has_complained = True
            say(f"can't write logs in {self._root}: {error.strerror}. Training goes on.")


def read_error_file(file: Path | None) -> Raised | None:
    """What torch's `@record` has written there, if anything."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if file:
            error = json.loads(file.read_text())["message"]
            traceback = str(error["extraInfo"]["py_callstack"]).encode(errors="replace").decode()
            return Raised(one_line(str(error["message"])), traceback=traceback)
    return None


def write_error_file(outcome: Outcome) -> None:
    """Whatever started us may want the cause in a file, as torchrun would give it."""
    if (file := os.environ.get(ERROR_FILE)) and outcome.phase is Phase.FAILED:
        output = "\n".join(outcome.verdict.cause.output if outcome.verdict else ())
        extra = {"py_callstack": output, "timestamp": str(int(time.time()))}
        error = {"message": outcome.message, "extraInfo": extra, "errorCode": outcome.exit_code}
        with contextlib.suppress(OSError):
            private_files.write(Path(file), json.dumps({"message": error}))
