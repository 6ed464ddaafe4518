"""Without TLS, whoever reads the network or answers at the coordinator's address gains nothing."""

import contextlib
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from meshcoord_protocol.v1 import agent_pb2, operator_pb2_grpc
from tests.support.harness import free_port

pytestmark = pytest.mark.frameworks(False)
TOKEN = "a-token-that-is-easy-to-spot"
STOP = "/meshcoord.v1.OperatorService/Stop"


@pytest.fixture
def job(lab):
    lab.write(lab.home / ".config/meshcoord/token", TOKEN)
    lab.serve()
    return lab.script("import cues; print('a secret of the script'); cues.wait('end')")


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, port))


@contextlib.contextmanager
def tapped(address):
    """Yields another address for it, and all that each connection there has sent and received."""
    recordings = []

    def copy(source, target, recording):
        with contextlib.suppress(OSError), target:
            while data := source.recv(2**16):
                recording += data
                target.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                caller, server = listener.accept()[0], connect(address)
                recordings.append((sent := bytearray(), received := bytearray()))
                for ends in ((caller, server, sent), (server, caller, received)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", recordings
        listener.shutdown(socket.SHUT_RDWR)


def test_a_recording_shows_nothing_and_does_nothing_when_it_is_played_again(lab, job):
    with tapped(lab.address) as (tap, recordings):
        agent = lab.meshrun("--coordinator", tap, "--job", "job", job)
        agent.wait_for("a secret")
        assert "a secret" in lab.coordinator("logs", "job", "--coordinator", tap).exits(0).out
        lab.coordinator("restart", "job", "--coordinator", tap).exits(0)
    agent.wait_for("a secret", times=2)
    everything = b"".join(part for recording in recordings for part in recording)
    assert len(everything) > 1000
    assert [text for text in (TOKEN, "a secret", job) if text.encode() in everything] == []

    with connect(lab.address) as again:
        again.sendall(recordings[-1][0])
        answer = b""
        while b"sealed with the token" not in answer:
            answer += again.recv(2**16)
    assert (lab.status()["generation"], lab.status()["phase"]) == (1, "running")
    lab.cue("end"), agent.exits(0)


@pytest.mark.parametrize("nonce", [[], [("meshcoord-nonce", "0" * 32)]], ids=["open", "sealed"])
def test_an_impostor_cannot_use_what_it_is_given(lab, job, nonce):
    agent, given = lab.agent("a", job, nnodes=1), queue.Queue()
    agent.wait_for("a secret")

    def answer(requests, context):
        context.send_initial_metadata(nonce)
        given.put((dict(context.invocation_metadata())["authorization"], next(requests)))
        return iter(())

    impostor = grpc.server(ThreadPoolExecutor(1))
    methods = {"Stop": grpc.stream_stream_rpc_method_handler(answer)}
    impostor.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("meshcoord.v1.OperatorService", methods)]
    )
    impostor.add_insecure_port(address := f"127.0.0.1:{free_port()}")
    impostor.start()
    try:
        said = lab.coordinator("stop", "job", "--coordinator", address).exits(1).err
        assert ("ended early" if nonce else "gave no answer") in said
    finally:
        impostor.stop(None).wait()
    header, request = given.get_nowait()
    assert TOKEN not in header
    with grpc.insecure_channel(lab.address) as channel:
        for each in (header, *(f"Bearer {word}" for word in header.split())):
            with pytest.raises(grpc.RpcError):
                channel.unary_unary(STOP)(request, 30, [("authorization", each)])
    lab.cue("end")
    assert "stop" not in agent.exits(0).err


def test_plain_grpc_still_works_with_the_token_and_health_checks_without(lab, job):
    with grpc.insecure_channel(lab.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
        locate = operator_pb2_grpc.OperatorServiceStub(channel).Locate
        leader = locate(agent_pb2.LocateRequest(), 30, [("authorization", f"Bearer {TOKEN}")])
    assert (check.status, leader.term) == (health_pb2.HealthCheckResponse.SERVING, 1)


def test_an_agent_with_a_token_obeys_no_coordinator_that_lacks_it(lab):
    lab.serve("--insecure")
    lab.environment["MESHCOORD_TOKEN"] = TOKEN
    lab.agent("a", lab.script(""), nnodes=1).is_refused("doesn't have our token", "--insecure")
    lab.agent("a", "--insecure", "train.py", nnodes=1).exits(0)
    assert "succeeded" in lab.ask("status", "job").exits(0).out
