"""Agreeing through the folder on a last snapshot to write, when the coordinator has gone."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import astuple

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from meshcoord_agent.snapshots.disk.folder import Folder
from meshcoord_agent.snapshots.disk.threads import Progress
from meshcoord_common import private_files
from meshcoord_common import snapshot_files as files
from meshcoord_protocol.rules.disk_writers import choose_writers
from meshcoord_protocol.snapshots import DiskOrder, PartId, SnapshotId

# Hosts notice at about the same time. We wait this long for one more, and for enough of them.
_QUIET_SECONDS, _LONGEST_SECONDS = 3.0, 20.0


def agree(
    folder: Folder,
    name: str,
    host: str,
    host_rank: int,
    parts: Sequence[PartId],
    progress: Progress,
) -> DiskOrder | None:
    """What this host should write. None if the hosts that came hold no whole snapshot."""
    meeting = folder.scratch(name)
    folder.claim.touch()
    private_files.make_folder(meeting)
    ours = {"host": host, "host_rank": host_rank, "parts": list(map(astuple, parts))}
    files.write_checked(meeting / xxh3_64_hexdigest(host.encode()), ours, is_lasting=False)

    held: dict[str, list[PartId]] = {}
    host_ranks: dict[str, int] = {}
    seen: set[str] = set()
    began = changed_at = time.monotonic()
    while True:
        for file in sorted(file for file in set(os.listdir(meeting)) - seen if file[0] != "."):
            progress.note()
            its = files.read_checked(meeting / file)
            held[its["host"]] = [PartId(SnapshotId(*each), *rest) for each, *rest in its["parts"]]
            host_ranks[its["host"]], changed_at = its["host_rank"], time.monotonic()
            seen.add(file)
        chosen, quiet = choose_writers(held, host_ranks), time.monotonic() - changed_at
        if chosen and (quiet >= _QUIET_SECONDS or all(part.hosts == 1 for part in parts)):
            snapshot, writers = chosen
            # Hosts that have come to other answers then write nothing together.
            mark = xxh3_64_intdigest(repr((snapshot, sorted(writers.items()))).encode())
            return DiskOrder(mark, snapshot, writers.get(host, ()))
        if quiet >= _QUIET_SECONDS and time.monotonic() - began >= _LONGEST_SECONDS:
            return None
        progress.note()
        time.sleep(0.1)
