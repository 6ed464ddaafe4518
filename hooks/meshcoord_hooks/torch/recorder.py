"""Reads how far this rank has got in each group, from torch's flight recorder.

The recorder doesn't number the sends between two ranks, and on Gloo doesn't list them, so we count
those ourselves. This is the one file that knows the recorder's format.
"""

from __future__ import annotations

import os
import time

from meshcoord_hooks.hints import TYPE_CHECKING, Any
from meshcoord_hooks.torch import captures

if TYPE_CHECKING:
    from collections.abc import Iterator

    Entry = dict[str, Any]
    # A group's name, the peer's rank in it, and "send" or "recv".
    Direction = tuple[str, int, str]
    # One send or recv: its direction, and its number there.
    Message = tuple[Direction, int]

ANY_PEER = -1
# From torch 2.15 on, "nccl" means the first of these. Each has a record of its own.
_NEW_NCCLS = ("nccl2", "nccl-lazy")
# With one of these, nothing retires NCCL's entries, and they point at events that may be gone.
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
# Every member must give these the same amount of data.
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")
_REPLACING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_MOST_SEQUENCES, _MOST_WAITS = 256, 4096


class Recorder:
    def __init__(self) -> None:
        # Our rank and the world's size, while there is a world.
        self.world: tuple[int, int] | None = None
        # How many sends or recvs have been issued in each direction.
        self.messages: dict[Direction, int] = {}
        # The one that the main thread is waiting for.
        self.awaited: Message | None = None
        # Those whose records can be read.
        self._backends: list[str] = []

    def on_world(self, torch: Any, world: Any) -> None:
        """Begin again, since a new world reuses the names and numbers of the last."""
        self.world, self.messages, self._backends = None, {}, []
        if world is None:
            return
        import bisect
        import collections
        import contextlib
        import json

        # The monitor's thread imports nothing itself.
        self._parse, self._bisect = json.loads, bisect.bisect
        self._native, self._cuda = torch._C._distributed_c10d, torch.cuda
        self._groups, self._world_began = torch.distributed.distributed_c10d._world, time.time_ns()
        self._waits: collections.deque[int] = collections.deque(maxlen=_MOST_WAITS)
        backends, blocks = ["gloo"], any(os.environ.get(n, "0") != "0" for n in _BLOCKING_WAIT)
        for backend in () if blocks else ("nccl", *_NEW_NCCLS):
            with contextlib.suppress(AttributeError, TypeError):  # This torch has no such record.
                self._read(backend, False)
                backends.append(backend)
        self.world, self._backends = (world.rank(), world.size()), backends

    def on_wait(self) -> None:
        """The new NCCL doesn't record where a batch of messages ends. None goes on past a wait."""
        if self.messages:
            self._waits.append(time.time_ns())

    def count_message(self, group: object, peer: int, kind: str) -> Message:
        return self._count((self._groups.pg_names.get(group, ""), peer, kind))

    def on_awaited(self, message: Message, finished_work: Any) -> None:
        """Only now does a recv from any rank show whose send it has matched."""
        if self.awaited == message:
            self.awaited = None
        (name, peer, kind), _ = message
        if peer == ANY_PEER and finished_work is not None:
            self._count((name, finished_work._source_rank(), kind))

    def counters(self) -> dict[str, list[Entry]]:
        """Each backend's counts of operations. It is quick, and asks no device."""
        return {
            backend: list(self._read(backend, False).get("pg_status", {}).values())
            for backend in self._backends
        }

    def device_is_behind(self) -> bool:
        """Whether NCCL has an operation to finish, for which any use of the device may block."""
        groups = (g for name, each in self.counters().items() if name != "gloo" for g in each)
        return any(g["last_enqueued_collective"] != g["last_completed_collective"] for g in groups)

    def uses_nccl(self) -> bool:
        return bool(self.world) and "nccl" in ",".join(
            list(self._groups.pg_backend_config.values())
        )

    def timeouts(self) -> list[object]:
        """Those of our groups' backends, if they tell."""
        found = []
        for group in list(self._groups.pg_names):
            for kind in group._device_types:
                try:
                    found.append(group._get_backend(kind).options._timeout)
                except (AttributeError, RuntimeError):
                    continue
        return found

    def lacks_nccl(self, has_trained: bool) -> bool:
        """Whether NCCL's record is empty, though it must have run what the script has issued."""
        if not self.uses_nccl():
            return False
        used = {backend for backend, counters in self.counters().items() if counters}
        return self._cuda.is_initialized() and (used <= {"gloo"} if has_trained else not used)

    def sequences(self, background_threads: set[int]) -> list[Entry] | None:
        """The latest sequences, or None if nothing has been recorded or can be read now.

        It holds the GIL for up to 0.1 s, so call it only when nothing has moved for a while.
        """
        members = {
            name: list(self._groups.pg_group_ranks.get(group, ()))
            for group, name in list(self._groups.pg_names.items())
        }
        states: dict[str, Entry] = {}
        unfinished_messages: list[Entry] = []
        for backend in self._backends:
            with captures.HeldOff() as is_safe:  # Reading the entries queries their events.
                if not is_safe:
                    return None
                record = self._read(backend, True)
            entries = [
                entry
                for entry in record.get("entries", ())
                if entry["time_created_ns"] >= self._world_began
                and members.get(entry["process_group"][0])
            ]
            _mark_unfinished(entries, self._batches(backend, entries), background_threads)
            for entry in entries:
                if not entry["is_p2p"]:
                    _add_collective(states, backend, entry, members[entry["process_group"][0]])
                elif entry["unfinished"]:
                    unfinished_messages.append(entry)
        found = [*states.values(), *self._message_states(members, unfinished_messages)]
        found.sort(key=lambda state: bool(state["unfinished"]))
        return found[-_MOST_SEQUENCES:] or None

    def partners(self, since: dict[Direction, int]) -> list[int]:
        """The peers of the sends and recvs since `messages` was this, each less our own rank."""
        groups = {name: group for group, name in list(self._groups.pg_names.items())}
        peers = {
            list(self._groups.pg_group_ranks[groups[name]])[peer]
            for (name, peer, kind), number in list(self.messages.items())
            if name in groups and peer != ANY_PEER and number != since.get((name, peer, kind))
        }
        return sorted(peer - self.world[0] for peer in peers) if self.world else []

    def save(self, folder: str) -> None:
        """Write each backend's record as torch itself would, for its `torchfrtrace`."""
        used = [backend for backend, counters in self.counters().items() if counters]
        for backend in used or ["gloo"]:
            if self.world:
                path = os.path.join(folder, f"{backend}_trace_rank_{self.world[0]}")
                with captures.HeldOff() as is_safe:
                    if not is_safe:
                        return
                    # The entries' own stacks would take seconds to look up.
                    record = self._dump(backend, "", includeStackTraces=False)
                try:
                    with open(os.open(path, _REPLACING, 0o600), "wb") as file:
                        file.write(record)
                except OSError:
                    return  # A full disk may be the very cause of the stall.

    def _count(self, direction: Direction) -> Message:
        self.messages[direction] = number = self.messages.get(direction, 0) + 1
        return direction, number

    def _read(self, backend: str, with_entries: bool) -> Entry:
        return dict(self._parse(self._dump(backend, "_json", with_entries, False)))

    def _dump(self, backend: str, form: str, *arguments: bool, **options: object) -> Any:
        name = "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace"
        chosen = {"backend": backend} if backend in _NEW_NCCLS else {}
        return getattr(self._native, name + form)(*arguments, **options, **chosen)

    def _batches(self, backend: str, entries: list[Entry]) -> list[object]:
        """For each entry, what it shares with those that run together with it.

        It also mends the old NCCL's entries, so that "retired" and "is_p2p" mean what they say.
        """
        if backend == "gloo":  # It runs all at once.
            return [None] * len(entries)
        batches: list[object] = [
            (each["process_group"][0], each["collective_seq_id"], each["p2p_seq_id"])
            for each in entries
        ]
        pairs = list(zip(entries, batches))
        if backend in _NEW_NCCLS:
            waits = list(self._waits)
            return [
                self._bisect(waits, entry["time_created_ns"]) if entry["is_p2p"] else batch
                for entry, batch in pairs
            ]
        # It retires what has timed out, and never the parts of a batch. The entry that closes a
        # batch of messages looks like a collective.
        completed = {batch for entry, batch in pairs if entry["state"] == "completed"}
        of_messages = {batch for entry, batch in pairs if entry["is_p2p"]}
        for entry, batch in pairs:
            entry["retired"], entry["is_p2p"] = batch in completed, batch in of_messages
        return batches

    def _message_states(
        self, members: dict[str, list[int]], unfinished: list[Entry]
    ) -> Iterator[Entry]:
        for direction, issued in list(self.messages.items()):
            name, peer, kind = direction
            if not (self.world and members.get(name)):
                continue
            if peer == ANY_PEER:  # No other member has this sequence, so it waits for them all.
                ends, route = members[name], f"any>{self.world[0]}"
            else:
                ends = [self.world[0], members[name][peer]]
                route = ">".join(map(str, ends if kind == "send" else ends[::-1]))
            # NCCL's entries are called "nccl:send 0->1" and "nccl:recv 0<-1".
            ending = f"->{peer}" if kind == "send" else f"<-{peer}"
            ours = [
                entry["unfinished"]
                for entry in unfinished
                if entry["process_group"][0] == name and entry["profiling_name"].endswith(ending)
            ]
            operation = ours and {**ours[0], "number": issued - len(ours) + 1, "name": kind}
            if (awaited := self.awaited) and awaited[0] == direction:
                operation = {"number": awaited[1], "name": kind}
            yield {
                "key": f"{name} {route}",
                "members": ends,
                "group": "",
                "issued": issued,
                "unfinished": operation or None,
            }


def _mark_unfinished(
    entries: list[Entry], batches: list[object], background_threads: set[int]
) -> None:
    """Give each entry the key "unfinished": its operation, if the script may be waiting for it."""
    first: list[object] = []
    for entry, batch in zip(entries, batches):
        entry["unfinished"] = None
        if not entry["retired"] and int(entry.get("thread_id", 0)) not in background_threads:
            first = first or [batch]
            entry["unfinished"] = _operation(entry, is_queued=batch not in first)


def _operation(entry: Entry, is_queued: bool) -> Entry:
    name, size = entry["profiling_name"].rpartition(":")[2], ""
    if name in _EQUAL_SIZES and len(entry["input_sizes"]) == 1:
        elements = 1
        for length in entry["input_sizes"][0]:
            elements *= length
        size = f"{elements} x {entry['input_dtypes'][0]}"
    operation = {"number": entry["collective_seq_id"], "name": name.lstrip("_"), "size": size}
    started = {"has_started": True} if entry.get("state") == "started" else {}
    return operation | {"is_queued": is_queued} | started


def _add_collective(
    states: dict[str, Entry], backend: str, entry: Entry, members: list[int]
) -> None:
    """One group can have both backends, and each numbers its own operations."""
    name, description = entry["process_group"]
    key = f"{name} {backend}"
    earlier = states.pop(key, {})
    states[key] = {
        "key": key,
        "members": members,
        "group": description,
        "issued": entry["collective_seq_id"],
        "unfinished": earlier.get("unfinished") or entry["unfinished"],
    }
