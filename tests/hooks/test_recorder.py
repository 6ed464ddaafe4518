"""Records that only NCCL writes, as torch's ProcessGroupNCCL.cpp and FlightRecorderHook.cpp do."""

import itertools
import json
import time
from types import SimpleNamespace

import pytest

from meshcoord_agent.workers.monitors import _read_sequence
from meshcoord_coordinator.core.stalls.wait_graph import WaitGraph, on_cycles
from meshcoord_hooks.torch import captures
from meshcoord_hooks.torch.recorder import Recorder

BACKGROUND = 99
both_nccls = pytest.mark.parametrize("backend", ["nccl", "nccl2"])


class World:
    """One rank of 8, with a group of ranks 1, 5 and 7."""

    def __init__(self, backend="nccl", rank=5):
        self.entries, self.recorder, self._backend, self._rank = [], Recorder(), backend, rank
        self._messages = itertools.count(1)

        def dump(*_, backend="gloo"):
            entries = self.entries if backend == self._backend else []
            numbers = {"last_enqueued_collective": "1", "last_completed_collective": "0"}
            return json.dumps({"entries": entries, "pg_status": {"0": numbers} if entries else {}})

        native = SimpleNamespace(
            _dump_fr_trace_json=dump, _dump_nccl_trace_json=lambda *_: dump(backend="nccl")
        )
        tables = SimpleNamespace(
            pg_names={"g": "3"},
            pg_group_ranks={"g": {1: 0, 5: 1, 7: 2}},
            pg_backend_config={"g": "cuda:nccl"},
        )
        torch = SimpleNamespace(
            _C=SimpleNamespace(_distributed_c10d=native),
            distributed=SimpleNamespace(distributed_c10d=SimpleNamespace(_world=tables)),
            cuda=SimpleNamespace(is_initialized=lambda: True),
        )
        self.recorder.on_world(torch, self)

    def rank(self):
        return self._rank

    def size(self):
        return 8

    def record(self, name, number, state="scheduled", p2p=0, **more):
        self.entries.append(
            {
                "profiling_name": f"{self._backend}:{name}",
                "process_group": ["3", "mesh_pp"],
                "collective_seq_id": number,
                "p2p_seq_id": p2p,
                "is_p2p": bool(p2p),
                "state": state,
                "retired": state == "completed",
                "thread_id": "1",
                "input_sizes": [[4, 2]],
                "input_dtypes": ["Float"],
                "time_created_ns": time.time_ns(),
                **more,
            }
        )

    def batch(self, *messages, state="scheduled"):
        """What batch_isend_irecv leaves, and a wait for its result."""
        ours, number = [1, 5, 7].index(self._rank), next(self._messages)
        for kind, peer in messages:
            self.recorder.count_message("g", peer, kind)
            name = f"{kind} {ours}{'->' if kind == 'send' else '<-'}{peer}"
            if self._backend == "nccl":
                self.record(name, 0, p2p=number)
            else:
                self.record(name, 0, state, p2p=(number := next(self._messages)))
        if self._backend == "nccl":
            self.record("coalesced", 0, state, p2p_seq_id=number)
        self.recorder.on_wait()
        time.sleep(1e-4)  # So that the next entry is later, even by a coarse clock.
        return number

    @property
    def states(self):
        found = self.recorder.sequences({BACKGROUND}) or ()
        return {each["key"]: (each["issued"], each["unfinished"]) for each in found}


@both_nccls
def test_the_earliest_unfinished_operation_counts_even_if_it_has_timed_out(backend):
    world = World(backend)
    world.record("all_reduce", 1, "completed")
    world.record("all_reduce", 2, retired=backend == "nccl")
    world.record("broadcast", 3)
    first = {"number": 2, "name": "all_reduce", "size": "8 x Float", "is_queued": False}
    assert world.states == {f"3 {backend}": (3, first)}
    assert world.recorder.device_is_behind()


@pytest.mark.parametrize(
    ("more", "states"),
    [
        ({"thread_id": str(BACKGROUND)}, {"3 nccl": (1, None)}),
        ({"time_created_ns": 1}, {}),
        ({"process_group": ["destroyed", ""]}, {}),
    ],
)
def test_no_wait_is_read_from_another_thread_or_a_group_that_is_gone(more, states):
    world = World()
    world.record("all_reduce", 1, **more)
    assert world.states == states


@both_nccls
def test_the_parts_of_a_batch_run_and_finish_together(backend):
    world = World(backend)
    world.batch(("send", 2), ("recv", 0), state="completed")
    last = world.batch(("send", 2), ("recv", 0))
    world.record("all_reduce", 1, p2p_seq_id=last)
    found = {key: (n, op["number"], op["is_queued"]) for key, (n, op) in world.states.items()}
    assert found == {"3 5>7": (2, 2, False), "3 1>5": (2, 2, False), f"3 {backend}": (1, 1, True)}
    assert world.recorder.partners(since={}) == [-4, 2]


def waits_of(backend, *batches):
    """Each member issues these batches, whose peers are given as distances round the group."""
    states = []
    for index, rank in enumerate((1, 5, 7)):
        world = World(backend, rank)
        for batch in batches:
            world.batch(*((kind, (index + distance) % 3) for kind, distance in batch))
        for state in map(_read_sequence, world.recorder.sequences(set())):
            states.append(type(state)(**vars(state) | {"ranks": (rank,)}))
    return WaitGraph(states, {1, 5, 7}).reach([1]).waits


@both_nccls
@pytest.mark.parametrize(
    "batches", [[[("recv", -1)]], [[("recv", -1)], [("send", 1)]]], ids=["receives", "sends behind"]
)
def test_a_ring_of_batches_that_wait_for_each_other_is_a_cycle(backend, batches):
    waits = waits_of(backend, *batches)
    assert len(on_cycles(waits)) == 3
    assert not any(wait.is_under_way for wait in waits)


@both_nccls
def test_a_ring_that_sends_and_receives_in_one_batch_is_only_slow(backend):
    waits = waits_of(backend, [("recv", -1), ("send", 1)])
    assert [wait.is_under_way for wait in waits] == [True] * 3


@both_nccls
def test_a_record_that_nothing_retires_is_not_read_and_counts_as_empty(monkeypatch, backend):
    usual = World(backend)
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    blocking = World(backend)
    for world in (usual, blocking):
        world.record("all_reduce", 1)
    assert blocking.states == {}
    assert [world.recorder.lacks_nccl(True) for world in (usual, blocking)] == [False, True]


def test_no_entry_is_read_while_a_graph_is_being_captured(monkeypatch, tmp_path):
    world = World()
    world.record("all_reduce", 1)
    monkeypatch.setattr(captures, "under_way", {"a graph"})
    world.recorder.save(tmp_path)
    assert (world.recorder.sequences(set()), list(tmp_path.iterdir())) == (None, [])
    captures.under_way.clear()
    assert [each["issued"] for each in world.recorder.sequences(set())] == [1]
