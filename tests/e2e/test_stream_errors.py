"""A real agent with workers, whose coordinator is replaced by a server that it can't work with."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from meshcoord_common.rpc.transport import PROTOCOL_TRAILER
from meshcoord_protocol.v1 import agent_pb2
from meshcoord_protocol.version import OURS

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]


def refuses(requests, context):
    context.set_trailing_metadata([(PROTOCOL_TRAILER, str(OURS.protocol))])
    context.abort(grpc.StatusCode.INVALID_ARGUMENT, "it shows too few devices.")


def sends_nonsense(requests, context):
    yield agent_pb2.CoordinatorMessage(halt=agent_pb2.Halt(urgency=99)).SerializeToString()


@contextlib.contextmanager
def serving(address, attach):
    server = grpc.server(ThreadPoolExecutor(2))
    if attach:
        methods = {"Attach": grpc.stream_stream_rpc_method_handler(attach)}
        handler = grpc.method_handlers_generic_handler("meshcoord.v1.AgentService", methods)
        server.add_generic_rpc_handlers([handler])
    server.add_insecure_port(address)
    server.start()
    try:
        yield
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize(
    ("attach", "flags", "complaint"),
    [
        (refuses, ["--insecure"], "too few devices"),
        (sends_nonsense, ["--insecure"], "Urgency 99 is unknown"),
        (sends_nonsense, [], "doesn't have our token"),
        (None, [], "is not a meshcoord coordinator"),
    ],
    ids=["a refusal", "an unknown value", "an impostor", "a load balancer"],
)
def test_the_workers_go_on_until_the_coordinator_is_back(lab, attach, flags, complaint):
    script = lab.script("import cues; print('working'); cues.wait('finish')")
    coordinator, agent = lab.serve(*flags), lab.agent("a", "--no-warm", *flags, script, nnodes=1)
    agent.wait_for("working")
    coordinator.signal(signal.SIGKILL)
    coordinator.exits(-signal.SIGKILL)
    with serving(lab.address, attach):
        agent.wait_for(f"{complaint}.* The workers go on")
    lab.serve(*flags)
    agent.wait_for("the coordinator is back")
    lab.cue("finish")
    assert agent.exits(0).out == "working\n"


def test_a_host_that_was_replaced_while_it_was_away_ends_its_workers(lab):
    script = lab.script("import cues; print('working'); cues.wait('finish')")
    lab.serve("--host-timeout", 1)
    old = lab.agent("a", "--no-warm", script, nnodes=1)
    old.wait_for("working")
    old.signal(signal.SIGSTOP)
    lab.status(until=lambda status: status["hosts"][0]["state"] == "unreachable")
    new = lab.agent("a", "--no-warm", script, nnodes=1)
    new.wait_for("working")
    old.signal(signal.SIGCONT)
    old.is_refused("host id a is held")
    lab.cue("finish")
    new.exits(0)
