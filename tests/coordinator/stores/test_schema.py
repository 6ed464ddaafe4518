import pytest

from meshcoord_coordinator.stores import schema
from meshcoord_protocol.failure import Failure, FailureKind, Verdict
from meshcoord_protocol.job import JobSpec
from meshcoord_protocol.storage import Record


@pytest.mark.parametrize(
    ("kind", "detail", "is_preempted"),
    [
        (FailureKind.HOST_LOST, "its agent was signalled", True),
        (FailureKind.HOST_LOST, "no contact for 10 s", False),
        (FailureKind.INIT, "its agent was signalled", False),
    ],
)
def test_a_preemption_that_was_stored_only_as_text_is_read_as_one(kind, detail, is_preempted):
    verdict = Verdict(Failure(0, kind, "a", None, detail, 1))
    [run] = schema.read_runs(
        schema.writes("run", Record("job", "run", 1, JobSpec(), verdict=verdict))
    )
    assert run.record.cause.preempted is is_preempted
