"""--snapshot-dir and its flags, and what tells one launch's snapshots from another's."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from meshcoord_agent.config.flags import Flags
from meshcoord_agent.output.agent_log import LogFunction
from meshcoord_agent.script.arguments import by_name
from meshcoord_agent.script.command import Command
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.text import listed, one_line

_EVERY_SECONDS = 300.0
# From SIGTERM to SIGKILL, by default, in both Slurm and Kubernetes.
_GRACE_SECONDS = 30.0


@dataclass(frozen=True)
class Launch:
    """A command. Its arguments may be secret, so only their names and hashes are kept."""

    script: str
    contents: str
    arguments: dict[str, str]

    @classmethod
    def of(cls, command: Command) -> Launch:
        path, contents = command.file or command.name, command.contents() or b""
        words = {name: "\0".join(each) for name, each in by_name(command.arguments).items()}
        arguments = {name: _hashed(os.fsencode(each)) for name, each in words.items()}
        return cls(os.path.realpath(path), _hashed(contents), arguments)

    def difference_from(self, earlier: Launch) -> str:
        """Empty if it is the same script, even if moved or edited, with the same arguments."""
        if self.script != earlier.script and self.contents != earlier.contents:
            return one_line(f"script was {earlier.script}")
        ours, theirs = self.arguments, earlier.arguments
        names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        return one_line(f"launch differed from this one in {listed(names)}") if names else ""


@dataclass(frozen=True)
class SnapshotDir:
    path: Path
    every: float
    discards: bool
    job: str
    launch: Launch
    # The seconds from SIGTERM to SIGKILL, and those that a launch waits for the file system.
    grace: float
    patience: float


def read_snapshot_dir(
    flags: Flags, command: Command, job: str, join_timeout: float, say: LogFunction
) -> SnapshotDir | None:
    if flags.snapshot_dir is None:
        if flags.snapshot_dir_every or flags.discard_snapshots:
            flag = "--snapshot-dir-every" if flags.snapshot_dir_every else "--discard-snapshots"
            raise UsageError(f"{flag} needs --snapshot-dir.")
        return None
    if not flags.snapshot_dir or "://" in flags.snapshot_dir:
        raise UsageError(
            f"--snapshot-dir is {flags.snapshot_dir!r}, but must be a folder that all hosts share."
        )
    if flags.script is None:
        return None
    discards = flags.discard_snapshots
    if discards and os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        say("--discard-snapshots was for the job's first start, and Slurm has requeued it since")
        discards = False
    return SnapshotDir(
        Path(os.path.expanduser(flags.snapshot_dir)).absolute(),
        flags.snapshot_dir_every or _EVERY_SECONDS,
        discards,
        job,
        Launch.of(command),
        _GRACE_SECONDS if flags.shutdown_timeout is None else flags.shutdown_timeout,
        join_timeout,
    )


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]
