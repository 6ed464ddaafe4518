"""Reads how far this rank has got in each group, from torch's flight recorder.

The recorder doesn't number the sends between two ranks, and on Gloo doesn't list them, so we count
those ourselves. This is the one file that knows the recorder's format.
"""

import os
import time

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from collections.abc import Container, Iterator
    from typing import Any

    Entry = dict[str, Any]
    # A group's name, the peer's rank in it, and "send" or "recv".
    Direction = tuple[str, int, str]
    # One send or recv: its direction, and its number there.
    Message = tuple[Direction, int]

ANY_PEER = -1
# With one of these, nothing retires NCCL's entries, and they point at events that may be gone.
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
# Every member must give these the same amount of data.
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")
_MOST_SEQUENCES = 256


class Recorder:
    def __init__(self) -> None:
        # Our rank and the world's size, while there is a world.
        self.world: tuple[int, int] | None = None
        # How many sends or recvs have been issued in each direction.
        self.messages: dict[Direction, int] = {}
        # The one that the main thread is waiting for.
        self.awaited: Message | None = None
        self._world_began = 0
        self._dumps: dict[str, str] = {}

    def on_world(self, c10d: "dict[str, Any]", world: "Any") -> None:
        """Begin again, since a new world reuses the names and numbers of the last."""
        import json

        self._parse, self._groups = json.loads, c10d["_world"]
        self._native = c10d["torch"]._C._distributed_c10d
        self._world_began, self.messages = time.time_ns(), {}
        self.world = None if world is None else (world.rank(), world.size())
        dumps = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
        if any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT):
            del dumps["nccl"]
        self._dumps = {
            backend: dump
            for backend, dump in dumps.items()
            if self.world and hasattr(self._native, f"{dump}_json")
        }

    def count_message(self, group: object, peer: int, kind: str) -> "Message":
        return self._count((self._groups.pg_names.get(group, ""), peer, kind))

    def on_awaited(self, message: "Message", finished_work: "Any") -> None:
        """Only now does a recv from any rank show whose send it has matched."""
        if self.awaited == message:
            self.awaited = None
        (name, peer, kind), _ = message
        if peer == ANY_PEER and finished_work is not None:
            self._count((name, finished_work._source_rank(), kind))

    def counters(self) -> "dict[str, list[Entry]]":
        """Each backend's counts of operations. It is quick, and asks no device."""
        return {
            backend: list(self._read(backend, False).get("pg_status", {}).values())
            for backend in list(self._dumps)
        }

    def device_is_behind(self) -> bool:
        """Whether NCCL has an operation to finish, for which any use of the device may block."""
        groups = self.counters().get("nccl", ())
        return any(g["last_enqueued_collective"] != g["last_completed_collective"] for g in groups)

    def sequences(self, background_threads: "Container[int]") -> "list[Entry] | None":
        """The latest sequences, or None if nothing has been recorded.

        It holds the GIL for up to 0.1 s, so call it only when nothing has moved for a while.
        """
        members = {
            name: list(self._groups.pg_group_ranks.get(group, ()))
            for group, name in list(self._groups.pg_names.items())
        }
        states: dict[str, Entry] = {}
        unfinished_messages: list[Entry] = []
        for backend in list(self._dumps):
            entries = [
                entry
                for entry in self._read(backend, True).get("entries", ())
                if entry["time_created_ns"] >= self._world_began
                and members.get(entry["process_group"][0])
            ]
            _mark_unfinished(entries, backend == "nccl", background_threads)
            for entry in entries:
                if not entry["is_p2p"]:
                    _add_collective(states, backend, entry, members[entry["process_group"][0]])
                elif entry["unfinished"]:
                    unfinished_messages.append(entry)
        found = [*states.values(), *self._message_states(members, unfinished_messages)]
        found.sort(key=lambda state: bool(state["unfinished"]))
        return found[-_MOST_SEQUENCES:] or None

    def partners(self, since: "dict[Direction, int]") -> "list[int]":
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
        for backend in used or list(self._dumps):
            if self.world:
                path = os.path.join(folder, f"{backend}_trace_rank_{self.world[0]}")
                # The entries' own stacks would take seconds to look up.
                record = getattr(self._native, self._dumps[backend])(includeStackTraces=False)
                try:
                    with open(path, "wb") as file:
                        file.write(record)
                except OSError:
                    return  # A full disk may be the very cause of the stall.

    def _count(self, direction: "Direction") -> "Message":
        self.messages[direction] = number = self.messages.get(direction, 0) + 1
        return direction, number

    def _read(self, backend: str, with_entries: bool) -> "Entry":
        dump = getattr(self._native, f"{self._dumps[backend]}_json")
        record: Entry = self._parse(dump(with_entries, False))
        return record

    def _message_states(
        self, members: "dict[str, list[int]]", unfinished: "list[Entry]"
    ) -> "Iterator[Entry]":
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
    entries: "list[Entry]", is_on_device: bool, background_threads: "Container[int]"
) -> None:
    """Give each entry the key "unfinished": its operation, if the script may be waiting for it."""

    def batch(entry: "Entry") -> "tuple[object, ...]":
        return entry["process_group"][0], entry["collective_seq_id"], entry["p2p_seq_id"]

    # NCCL retires what has timed out, and never the parts of a batch. Gloo has only one state.
    completed = {batch(entry) for entry in entries if entry["state"] == "completed"}
    first = None
    for entry in entries:
        is_finished = batch(entry) in completed if is_on_device else entry["retired"]
        entry["unfinished"] = None
        if not is_finished and int(entry.get("thread_id", 0)) not in background_threads:
            first = first or batch(entry)
            entry["unfinished"] = _operation(entry, is_on_device and batch(entry) != first)


def _operation(entry: "Entry", is_queued: bool) -> "Entry":
    name, size = entry["profiling_name"].rpartition(":")[2], ""
    if name in _EQUAL_SIZES and len(entry["input_sizes"]) == 1:
        elements = 1
        for length in entry["input_sizes"][0]:
            elements *= length
        size = f"{elements} x {entry['input_dtypes'][0]}"
    number = entry["collective_seq_id"]
    return {"number": number, "name": name.lstrip("_"), "size": size, "is_queued": is_queued}


def _add_collective(
    states: "dict[str, Entry]", backend: str, entry: "Entry", members: "list[int]"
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
