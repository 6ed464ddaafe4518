import dataclasses
import importlib
import types
import typing
from collections.abc import Sequence
from enum import Enum

import pytest
from google.protobuf import descriptor_pool
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from meshcoord_protocol import (
    agent,
    codec,
    failure,
    job,
    operator,
    snapshots,
    stalls,
    storage,
    version,
    worker,
)
from meshcoord_protocol.agent import AgentMessage
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.storage import Record
from meshcoord_protocol.v1 import job_pb2
from meshcoord_protocol.worker import WorkerRequest
from tests.support.fuzzing import refusal_allowed

TYPES = [
    value
    for module in (agent, failure, job, operator, snapshots, stalls, storage, version, worker)
    for value in vars(module).values()
    if isinstance(value, type) and value.__module__ == module.__name__
]
MESSAGES = [cls for cls in TYPES if dataclasses.is_dataclass(cls)]
ENUMS = [cls for cls in TYPES if issubclass(cls, Enum) and len(cls)]
WITHIN_LIMITS = {
    agent.Profile: {"steps": st.integers(1, 20)},
    job.JobSpec: {
        "min_nodes": st.sampled_from([None, 1]),
        "last_call": st.floats(0, 60),
        "restart_backoff": st.none() | st.floats(0, 60),
        "snapshot_copies": st.sampled_from([None, 0, 2]),
    },
    snapshots.PartId: {"hosts": st.just(300)},
    snapshots.Blocks: dict.fromkeys(("sizes", "checksums"), st.tuples(st.integers(0, 2**64 - 1))),
    snapshots.Manifest: {"buffers": st.just((snapshots.Blocks((1,), (2,)),))},
    snapshots.Put: {"sizes": st.just((1,))},
}


def arbitrary(hint):
    if hint is Mesh:
        return st.sampled_from(["dp=-1", "dp=2,tp=4"]).map(Mesh.parse)
    if dataclasses.is_dataclass(hint):
        parts = {name: arbitrary(part) for name, part in typing.get_type_hints(hint).items()}
        return st.builds(hint, **parts | WITHIN_LIMITS.get(hint, {}))
    if isinstance(hint, types.UnionType):
        return st.one_of(*map(arbitrary, typing.get_args(hint)))
    if typing.get_origin(hint) in (tuple, Sequence):
        return st.lists(arbitrary(typing.get_args(hint)[0]), max_size=2).map(tuple)
    valid = {
        bytes: st.binary(max_size=32),
        int: st.integers(1, 256),
        float: st.floats(1, 1e6),
        str: st.text("aé/1", min_size=1),
    }
    return valid[hint] if hint in valid else st.from_type(hint)


@pytest.mark.parametrize("cls", MESSAGES)
@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_dataclass_has_its_messages_fields_and_survives_the_wire(cls, data):
    value = data.draw(arbitrary(cls))
    assert repr(codec.from_bytes(cls, codec.to_bytes(value))) == repr(value)

    fields = codec.encode(value).DESCRIPTOR.fields
    named = {
        "body" if f.containing_oneof and f.containing_oneof.name == "body" else f.name
        for f in fields
    }
    assert named == {field.name for field in dataclasses.fields(cls)}


@pytest.mark.parametrize("cls", ENUMS)
def test_an_enum_has_all_its_protobuf_values(cls):
    importlib.import_module(cls.__module__.replace(".", ".v1.") + "_pb2")
    descriptor = descriptor_pool.Default().FindEnumTypeByName(f"meshcoord.v1.{cls.__name__}")
    assert len(descriptor.values) == len(cls) + 1


def test_rank_zero_is_not_mistaken_for_no_rank():
    cause = failure.Failure(0, failure.FailureKind.EXIT, "a", 0, "code 1", 1)
    assert codec.from_bytes(failure.Failure, codec.to_bytes(cause)).rank == 0


def test_a_message_from_a_later_version_is_skipped():
    field_99_empty = b"\x9a\x06\x00"
    assert codec.from_bytes(agent.CoordinatorMessage, field_99_empty).body is None


def test_an_unknown_enum_value_is_refused():
    with pytest.raises(UsageError, match="Phase 99 is unknown"):
        codec.decode(job.Outcome, job_pb2.Outcome(phase=99))


def test_specs_that_compare_as_equal_are_not_mistaken_for_each_other():
    for spares in (1, 2):
        join = agent.Join("job", job.JobSpec(spares=spares), job.Host("a", "a", 1))
        assert codec.from_bytes(agent.Join, codec.to_bytes(join)).spec.spares == spares


@pytest.mark.parametrize("kind", [AgentMessage, WorkerRequest, Record])
@given(data=st.binary(max_size=40))
def test_bytes_from_the_wire_or_a_store(kind, data):
    with refusal_allowed():
        assert codec.body_length(data[:4]) <= codec.LONGEST_BODY
    with refusal_allowed():
        assert isinstance(codec.from_bytes(kind, data), kind)
