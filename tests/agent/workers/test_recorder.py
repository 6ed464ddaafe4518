"""Records that only NCCL writes. Their shapes are those of torch's ProcessGroupNCCL.cpp."""

import json
import time
from types import SimpleNamespace

import pytest

from meshcoord_agent.site.meshcoord_recorder import Recorder

BACKGROUND = 99


class World:
    """Rank 5 of 8, with a group of ranks 1, 5 and 7."""

    def __init__(self):
        self.entries, self.recorder = [], Recorder()
        native = SimpleNamespace(
            _dump_nccl_trace_json=lambda *_: json.dumps({"entries": self.entries})
        )
        tables = SimpleNamespace(pg_names={"g": "3"}, pg_group_ranks={"g": {1: 0, 5: 1, 7: 2}})
        torch = SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=native))
        self.recorder.on_world({"_world": tables, "torch": torch}, self)

    def rank(self):
        return 5

    def size(self):
        return 8

    def record(self, name, number, state="scheduled", p2p=0, **more):
        self.entries.append(
            {
                "profiling_name": f"nccl:{name}",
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

    @property
    def states(self):
        found = self.recorder.sequences({BACKGROUND}) or ()
        return {each["key"]: (each["issued"], each["unfinished"]) for each in found}


def test_the_earliest_unfinished_operation_counts_even_if_it_has_timed_out():
    world = World()
    world.record("all_reduce", 1, "completed")
    world.record("all_reduce", 2, retired=True)
    world.record("broadcast", 3)
    first = {"number": 2, "name": "all_reduce", "size": "8 x Float", "is_queued": False}
    assert world.states == {"3 nccl": (3, first)}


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


def test_the_parts_of_a_batch_finish_with_it():
    world = World()
    for batch, state in ((1, "completed"), (2, "scheduled")):
        for name, peer, kind in (("send 1->2", 2, "send"), ("recv 1<-0", 0, "recv")):
            world.recorder.count_message("g", peer, kind)
            world.record(name, 0, p2p=batch)
        world.record("coalesced", 0, state, p2p=batch)
    world.record("all_reduce", 1, p2p_seq_id=2)
    found = {key: (n, op["number"], op["is_queued"]) for key, (n, op) in world.states.items()}
    assert found == {"3 5>7": (2, 2, False), "3 1>5": (2, 2, False), "3 nccl": (1, 1, True)}
    assert world.recorder.partners(since={}) == [-4, 2]


def test_a_record_that_nothing_retires_is_not_read(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    world = World()
    world.record("all_reduce", 1)
    assert world.states == {}
