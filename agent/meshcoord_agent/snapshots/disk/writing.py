"""One host's share of one round, which runs in a thread. Hosts meet in the round's own folder.

1. Each posts an offer, which lists its part's tensors.
2. The leader, who has part 0, gives each replicated tensor to one part, and posts the plans.
3. Each writes its tensors, and then its index.
4. The leader adds the manifest, and renames the folder.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple
from pathlib import Path

from meshcoord_agent.config.snapshot_dir import Launch
from meshcoord_agent.snapshots.disk import tensor_file, threads
from meshcoord_agent.snapshots.disk.folder import Folder
from meshcoord_agent.snapshots.disk.threads import Progress
from meshcoord_agent.snapshots.parts import Part
from meshcoord_common import private_files
from meshcoord_common import snapshot_files as files
from meshcoord_common.snapshot_files import RankIndex, part_file
from meshcoord_protocol.errors import Unavailable
from meshcoord_protocol.text import listed

_LONGEST_PAUSE = 0.5
# By digest: a tensor's name in its part, and its size.
_Offer = dict[str, tuple[str, int]]


class Writing:
    def __init__(
        self, folder: Folder, round_name: str, parts: Sequence[Part], progress: Progress
    ) -> None:
        self._folder, self._draft = folder, folder.scratch(round_name)
        self._parts, self._progress = parts, progress
        self._first = parts[0].id
        self._is_leader = self._first.host_rank == 0

    def run(self, clears_up: bool) -> None:
        """Raises an Error or OSError. One that `clears_up` knows of no other round that goes on."""
        try:
            self._folder.claim.touch()
            if self._is_leader and clears_up:
                self._folder.remove_scratch(self._progress, but=self._draft)
            private_files.make_folder(self._draft)
            self._write()
        except Exception:
            self._folder.remove(self._draft, Progress())
            raise

    def _write(self) -> None:
        contents = {part: _Contents(part) for part in self._parts}
        for part, its in contents.items():
            offer = {"launch": asdict(self._folder.launch), "tensors": its.offer}
            files.write_checked(self._file(part, "offer"), offer, is_lasting=False)
        launches = self._plan() if self._is_leader else []
        for part, its in contents.items():
            self._wait_for([self._file(part, "plan")])
            self._write_part(part, its, files.read_checked(self._file(part, "plan")))
        if self._is_leader:
            self._wait_for(self._all("json"))
            for file in (*self._all("offer"), *self._all("plan")):
                self._progress.note()
                file.unlink()
            self._folder.publish(self._draft, self._first, launches)
            self._folder.remove(self._draft, self._progress)

    def _plan(self) -> list[Launch]:
        """Returns the ways in which the hosts were launched."""
        self._wait_for(self._all("offer"))
        offers, launches = [], []
        for file in self._all("offer"):
            self._progress.note()
            offer = files.read_checked(file)
            offers.append(offer["tensors"])
            if (launch := Launch(**offer["launch"])) not in launches:
                launches.append(launch)
        writers = share_out(offers)
        for offer, file in zip(offers, self._all("plan"), strict=True):
            self._progress.note()
            plan = {key: (writers[key], offers[writers[key]][key][0]) for key in offer}
            files.write_checked(file, plan, is_lasting=False)
        return launches

    def _write_part(self, part: Part, its: _Contents, plan: dict[str, tuple[int, str]]) -> None:
        number = part.id.host_rank
        ours = {t.name: t for rank in its.tensors for t in rank if plan[t.digest][0] == number}
        tensor_file.write(self._file(part, "safetensors"), part, ours, self._progress)
        ranks = [
            RankIndex(
                index,
                list(part.blocks[local_rank].sizes),
                list(part.blocks[local_rank].checksums),
                [(*plan[tensor.digest], tensor.blocks) for tensor in its.tensors[local_rank]],
            )
            for local_rank, index in enumerate(its.indexes)
        ]
        self._progress.note()
        name = files.folder_name(self._folder.run_id, *astuple(part.id.snapshot))
        files.write_part_index(self._draft, name, number, ranks)

    def _wait_for(self, wanted: Iterable[Path]) -> None:
        """For as long as some host keeps writing. Listing gets past an NFS client's cache."""
        names, pause = {file.name for file in wanted}, 0.002
        sizes, look_at = None, time.monotonic() + threads.PATIENCE_SECONDS / 10
        while missing := names.difference(os.listdir(self._draft)):
            self._progress.note()
            if time.monotonic() >= look_at:
                if sizes == (sizes := self._sizes()):
                    raise Unavailable(
                        f"other hosts' files never came ({listed(sorted(missing))}). Check that "
                        f"all hosts share {self._folder.path}"
                    )
                look_at = time.monotonic() + threads.PATIENCE_SECONDS
            time.sleep(pause := min(pause * 1.1, _LONGEST_PAUSE))

    def _sizes(self) -> dict[str, int]:
        with os.scandir(self._draft) as entries:
            return {each.name: each.stat().st_size for each in entries if each.name[0] != "."}

    def _file(self, part: Part, suffix: str) -> Path:
        return part_file(self._draft, part.id.host_rank, suffix)

    def _all(self, suffix: str) -> list[Path]:
        return [part_file(self._draft, number, suffix) for number in range(self._first.hosts)]


class _Contents:
    """Of one part, by local rank."""

    def __init__(self, part: Part) -> None:
        names: dict[str, str] = {}
        self.indexes = [tensor_file.read_index(part, rank) for rank in range(part.ranks)]
        self.tensors = [
            list(tensor_file.tensors_in(part, local_rank, index, names))
            for local_rank, index in enumerate(self.indexes)
        ]
        self.offer: _Offer = {t.digest: (t.name, t.size) for rank in self.tensors for t in rank}


def share_out(offers: Sequence[_Offer]) -> dict[str, int]:
    """By digest, the part that writes each tensor. Replicas go to whichever has least to write."""
    having: dict[str, list[int]] = defaultdict(list)
    sizes = {}
    for number, offer in enumerate(offers):
        for key, (_, size) in offer.items():
            having[key].append(number)
            sizes[key] = size
    loads, writers = [0] * len(offers), {}
    for key in sorted(having, key=lambda key: (len(having[key]), -sizes[key])):
        writers[key] = writer = min(having[key], key=loads.__getitem__)
        loads[writer] += sizes[key]
    return writers
