"""Clients that misbehave, beside a job that must come to no harm."""

import contextlib
import os
import queue
import threading

import grpc
import pytest

from meshcoord_protocol import agent as orders
from meshcoord_protocol import codec
from meshcoord_protocol.job import Host, JobSpec
from meshcoord_protocol.v1.agent_pb2 import AgentMessage
from tests.support.harness import wait_until

pytestmark = pytest.mark.faults


class RawAgent:
    """It sends whatever it is told to, and reads only when it is asked to."""

    def __init__(self, address):
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._unsent = queue.Queue(maxsize=8)
        attach = self._channel.stream_stream("/meshcoord.v1.AgentService/Attach")
        self.call = attach(iter(self._unsent.get, None))

    def send(self, message=None, timeout=60, **body):
        self._unsent.put(message or AgentMessage(**body).SerializeToString(), timeout=timeout)

    def join(self, job, name="x", nnodes=1, run_id="", **overrides):
        join = codec.encode(orders.Join(job, JobSpec(nnodes), Host(name, name, 2), run_id=run_id))
        join.MergeFrom(type(join)(**overrides))
        self.send(join=join)
        return self

    def until(self, kind):
        heard = (codec.from_bytes(orders.CoordinatorMessage, data).body for data in self.call)
        return next(order for order in heard if isinstance(order, kind))

    def refusal(self):
        with pytest.raises(grpc.RpcError) as refused:
            list(self.call)
        return refused.value.details()

    def close(self):
        self._channel.close()
        with contextlib.suppress(queue.Full):
            self._unsent.put_nowait(None)


@pytest.fixture
def raw(lab):
    """When the test is over, an honest job must still pass barriers, and never have restarted."""
    script = lab.script("""
        import os, time, meshcoord
        s = meshcoord.init(groups=False)
        for round in range(10**6):
            s.barrier(timeout=60)
            print("round", round, "of generation", s.generation)
            if os.path.exists("finish"):
                break
            time.sleep(0.05)
    """)
    coordinator = lab.serve("--insecure")
    honest = lab.agent("a", "--insecure", "--no-warm", script, job="honest", nnodes=1)
    honest.wait_for("round 0")
    with contextlib.ExitStack() as stack:

        def raw():
            return stack.enter_context(contextlib.closing(RawAgent(lab.address)))

        raw.honest = honest
        yield raw
    lab.cue("finish")
    assert "generation 1" not in honest.exits(0).out
    assert "Traceback" not in coordinator.err


def test_every_limit_has_a_clear_refusal(raw):
    axes = [{"name": f"a{number}", "size": 1} for number in range(16)]
    for overrides, complaint in [
        ({"spec": {"nnodes": 16_385}}, "--nnodes is 16385, but must be from 1 to 16384"),
        ({"host": {"devices": 257}}, "devices is 257, but must be from 1 to 256"),
        ({"spec": {"mesh": {"axes": axes}}}, "mesh axes is 17, but must be from 1 to 16"),
        ({"host": {"id": "x" * 129}}, "has 129 characters; the limit is 128"),
        ({"host": {"address": "\x1b[2J"}}, "a character that can't be printed"),
        ({"host": {"not_per_device": "x" * 2**22}}, "larger than max"),
        ({"host": {"traits": [{}] * 200_000}}, "more than 100000 parts"),
    ]:
        assert complaint in raw().join("job", **overrides).refusal()

    (agent := raw().join("job")).until(orders.Prepare)
    arrival = {"name": "b", "ranks": [0], "payload": bytes(2**20 + 1), "store_as": "v"}
    agent.send(barrier={"arrivals": [arrival]})
    assert "1048577, but must be from 0 to 1048576" in agent.refusal()


def test_what_is_no_message_of_ours_is_refused(raw):
    (agent := raw()).send(b"\xff\xff\xff")
    assert "should hold" in agent.refusal()
    (agent := raw()).send(status={"stage": 1})
    assert "must begin with Join" in agent.refusal()
    (agent := raw().join("job")).send(status={"stage": 99})
    assert "Stage 99 is unknown" in agent.refusal()


def test_a_stream_speaks_only_for_its_own_host_and_job(lab, raw):
    run_id = raw().join("job", "first", nnodes=9).until(orders.Welcome).run_id
    assert "no record of this run" in raw().join("another", run_id=run_id).refusal()

    for number, news in enumerate(
        [
            {"status": {"stage": 2, "failure": {"kind": 2, "rank": 0}}},
            {"status": {"stage": 2, "exits": {"clean": [0]}}},
            {"barrier": {"arrivals": [{"name": "b", "ranks": [0, 1, 2, 3]}]}},
        ]
    ):
        raw().join(job := f"job{number}", "x", nnodes=2).until(orders.Welcome)
        (second := raw().join(job, "y", nnodes=2)).until(orders.Welcome)
        # A second Join changes nothing.
        second.join("honest", "a").send(**news)
        assert "host y speaks for rank 0 though it has ranks 2-3" in second.refusal()


def test_a_flood_and_a_reader_that_has_stalled_harm_no_other_job(lab, raw):
    stalled, flooding = raw().join("stalled"), raw().join("flooding")
    costly = AgentMessage(status={"stage": 1, "generation": 7, "workers": [{}] * 30_000})
    done = threading.Event()

    def flood():
        while not done.is_set():
            with contextlib.suppress(queue.Full):
                flooding.send(costly.SerializeToString(), timeout=0.1)

    (thread := threading.Thread(target=flood)).start()
    try:
        with contextlib.suppress(queue.Full):
            for _ in range(200):
                stalled.send(recall={"names": ["n" * 128] * 1000}, timeout=1)
        wait_until(lambda: lab.status("stalled")["hosts"][0]["state"] != "active")
        raw.honest.wait_for("round", times=raw.honest.out.count("round") + 40)
    finally:
        done.set()
        thread.join()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_the_workers_sockets_are_closed_to_other_users(lab):
    script = lab.script("""
        import os, socket, meshcoord
        from meshcoord._agent_link import AgentLink
        from meshcoord_protocol.worker import Hello

        print(type(AgentLink.find().ask(Hello())).__name__)
        os.seteuid(65534)
        try:
            AgentLink.find().ask(Hello())
        except meshcoord.Unavailable:
            print("refused")
        stacks = socket.socket(socket.AF_UNIX)
        stacks.connect("\\0" + os.environ["MESHCOORD_AGENT"].partition(":")[0] + "-hooks")
        print(stacks.recv(1))
    """)
    assert lab.meshrun(script).exits(0).out == "Briefing\nrefused\nb''\n"


def test_the_tcp_store_outgrows_the_soft_limit_on_files_and_workers_keep_it(lab):
    # Touching the script has the agent make a new template, after it has raised its own limit.
    script = lab.script("""
        import os, resource
        import cues, torch.distributed as dist
        cues.tell(limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        dist.init_process_group("gloo")
        clones = [dist.distributed_c10d._get_default_store().clone() for _ in range(80)]
        dist.barrier()
        os.utime(__file__)
        raise SystemExit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """)
    command = f"ulimit -Sn 128; exec meshrun --nproc-per-node 2 --max-restarts 1 {script}"
    agent = lab.start("sh", "-c", command).exits(0)
    assert [told["limit"] for told in agent.facts] == [128] * 4
    assert "importing the libraries again" in agent.err


def test_a_hard_limit_on_files_that_is_too_low_for_the_plan_is_named(lab):
    mesh = ",".join(["dp=16", *(f"{axis}=1" for axis in "abcdefg")])
    command = f"ulimit -n 256; exec meshrun --nproc-per-node 16 --mesh {mesh} --no-python true"
    assert "the TCPStore may need 336 open files" in lab.start("sh", "-c", command).exits(0).err
