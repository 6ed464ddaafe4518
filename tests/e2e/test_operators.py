"""`coordinator` and its commands, against real agents."""

import json
import re

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from meshcoord_protocol.v1 import agent_pb2, operator_pb2

pytestmark = pytest.mark.frameworks(False)

WAITS = "import cues; print('ready'); cues.wait('finish')"


@pytest.mark.frameworks(True)
def test_status_shows_every_rank_and_what_its_init_did(lab):
    script = lab.script("import cues, meshcoord; meshcoord.init(); cues.wait('finish')")
    lab.serve()
    lab.agents("--nproc-per-node", 2, "--mesh", "dp=-1,tp=2", "--topology", "z1/r1", script)
    lab.status(until=lambda s: s["ranks"] and all(rank["report"] for rank in s["ranks"]))
    lab.agent("c", "--nproc-per-node", 2, "--mesh", "dp=-1,tp=2", script).wait_for("as a spare")

    status = json.loads(lab.ask("status", "job", "--json").exits(0).out)
    expected = {
        "phase": "running",
        "generation": 0,
        "mode": "per-device",
        "mesh": {"dp": 2, "tp": 2},
    }
    assert expected.items() <= status.items()
    hosts = [(host["id"], host["state"], host["topology"]) for host in status["hosts"]]
    assert hosts == [("a", "active", "z1/r1"), ("b", "active", "z1/r1"), ("c", "spare", "")]
    rank = status["ranks"][2]
    assert (rank["rank"], rank["host"], rank["local_rank"]) == (2, "b", 0)
    assert rank["devices"] == [{"index": 0, "coords": {"dp": 1, "tp": 0}}]
    assert (rank["report"]["runtime"], rank["report"]["backend"]) == ("torch", "gloo")
    groups = [(group["name"], group["size"]) for group in rank["report"]["groups"]]
    assert groups == [("world", 4), ("dp", 2), ("tp", 2)]


def test_status_shows_a_mesh_that_init_chose(lab):
    lab.serve()
    script = lab.script("import meshcoord; meshcoord.init(mesh='dp=1,tp=2', groups=False)")
    lab.agent("a", "--no-warm", "--nproc-per-node", 2, script, nnodes=1).exits(0)
    status = lab.status()
    assert status["mesh"] == {"dp": 1, "tp": 2}
    assert status["ranks"][1]["devices"][0]["coords"] == {"dp": 0, "tp": 1}


@pytest.mark.faults
def test_jobs_share_a_coordinator_and_stop_ends_only_one(lab):
    script = lab.script(WAITS)
    lab.serve()
    doomed, other = lab.agents(script, job="doomed"), lab.agents(script, job="other")
    for agent in doomed + other:
        agent.wait_for("ready")
    following = lab.ask("events", "doomed", "--follow", "--json")
    following.wait_for('"running"')

    assert lab.ask("stop", "doomed").exits(0).out == "job doomed stopped\n"
    for agent in doomed:
        agent.exits(3)
    kinds = [json.loads(line)["kind"] for line in following.exits(0).out.splitlines()]
    assert kinds == ["joined", "waiting", "joined", "starting", "running", "stopping", "stopped"]
    listing = lab.ask("status").exits(0).out
    assert re.search("doomed +stopped", listing)
    assert re.search("other +running", listing)
    lab.ask("status", "othre").is_refused("Did you mean other?")
    lab.cue("finish")
    for agent in other:
        agent.exits(0)


def test_stop_now_does_not_wait_for_a_deaf_worker(lab):
    script = lab.script("import signal; signal.signal(15, signal.SIG_IGN); " + WAITS)
    lab.serve()
    agent = lab.agent("a", "--shutdown-timeout", 10**6, script, nnodes=1)
    agent.wait_for("ready")
    lab.ask("stop", "job", "--now").exits(0)
    agent.exits(3)


def test_a_name_can_be_used_again_once_its_job_has_ended(lab):
    script = lab.script("")
    lab.serve()
    lab.agent("a", script, nnodes=1).exits(0)
    first = lab.status()
    lab.agent("a", "--nproc-per-node", 2, "--max-restarts", 1, script, nnodes=1).exits(0)
    assert lab.status()["run_id"] != first["run_id"]


def test_only_health_checks_need_no_token(lab):
    coordinator = lab.serve()
    token = lab.coordinator("token").exits(0).out.strip()
    assert token not in coordinator.err
    with grpc.insecure_channel(lab.address, [("grpc.enable_http_proxy", 0)]) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING

        methods = [
            f"/{service.full_name}/{method.name}"
            for file in (agent_pb2, operator_pb2)
            for service in file.DESCRIPTOR.services_by_name.values()
            for method in service.methods
        ]
        for method in [*methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
            with pytest.raises(grpc.RpcError) as refusal:
                list(channel.stream_stream(method)(iter([b""]), timeout=30))
            assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED


def test_reflection_describes_the_services(lab):
    lab.serve("--insecure")
    with grpc.insecure_channel(lab.address, [("grpc.enable_http_proxy", 0)]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "meshcoord.v1.OperatorService" in database.get_services()
        file = database.FindFileContainingSymbol("meshcoord.v1.AgentService")
    assert file.service[0].method[0].name == "Attach"
    assert lab.ask("status", "--insecure").exits(0).out == "No jobs.\n"
