"""Several coordinators on one etcd, and stores that fail. All on loopback."""

import json
import resource
import shutil
import signal
import urllib.error

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.certificates import Authority
from tests.support.etcd import Etcd, need_etcd
from tests.support.harness import BIN, DIRECT, free_port

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]


def pair(lab, etcd):
    coordinators, addresses = [], [f"127.0.0.1:{free_port()}" for _ in range(2)]
    for lab.address in addresses:
        coordinators.append(lab.serve("--store", etcd.url()))
    coordinators[1].wait_for(f"standing by, as {addresses[0]} leads")
    lab.address = ",".join(addresses)
    return *coordinators, addresses


def is_ready(address, service="meshcoord.v1.AgentService"):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(channel).Check(request)
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def test_a_failover_loses_nothing_and_finishes_what_was_in_flight(lab):
    script = lab.script("""
        import os, cues, meshcoord
        s = meshcoord.init(groups=False)
        cues.tell(generation=s.generation, seed=s.decide("seed", os.getpid), pid=os.getpid())
        s.barrier()
        assert (s.generation, s.rank) != (0, 1)
        if s.generation == 1:
            s.rank and cues.wait("failed over")
            s.barrier("in flight")
            print("passed")
            cues.wait("fail" if s.rank else "never")
            raise SystemExit(9)
        s.generation or cues.wait("never")
    """)
    first, second, addresses = pair(lab, etcd := Etcd(lab))
    assert list(map(is_ready, addresses)) == [True, False]
    # One agent is given only the standby's address, and so is an operator.
    a = lab.agent("a", "--no-warm", "--max-restarts", 2, script)
    b = lab.agent("b", "--no-warm", "--max-restarts", 2, "--coordinator", addresses[1], script)
    a.wait_for_facts(2), b.wait_for_facts(2)
    asked = lab.coordinator("status", "job", "--json", "--coordinator", addresses[1])
    before, verdict = json.loads(asked.exits(0).out), lab.why()
    following = lab.ask("events", "job", "--follow", "--json")
    following.wait_for('"running"', times=2)

    first.signal(signal.SIGKILL)
    lab.cue("failed over")
    a.wait_for("passed"), b.wait_for("passed")
    after = lab.status(until=lambda status: all(rank["pid"] for rank in status["ranks"]))
    for key in ("run_id", "generation", "restarts", "digest", "hosts", "cause"):
        assert after[key] == before[key]
    assert [rank["pid"] for rank in after["ranks"]] == [a.facts[1]["pid"], b.facts[1]["pid"]]
    assert lab.why()["cause"] == verdict["cause"]

    lab.serve("--store", etcd.url(), "--listen", addresses[0])
    second.signal(signal.SIGSTOP)
    lab.cue("fail")
    assert "generation 1 failed: rank 1 on host b exited with code 9" in a.exits(0).err
    assert len({facts["seed"] for facts in a.facts + b.exits(0).facts}) == 1
    events = [json.loads(line) for line in following.exits(0).out.splitlines()]
    assert [event["sequence"] for event in events] == list(range(len(events)))


WAITS = """
    import cues, meshcoord
    s = meshcoord.init(groups=False)
    print("generation", s.generation)
    cues.wait("meet"), s.barrier(), print("met"), cues.wait("finish")
"""


@pytest.mark.parametrize("trouble", ["etcd is down", "the disk is full"])
def test_training_goes_on_and_assignments_freeze_while_the_store_is_of_no_use(lab, trouble):
    script, no_limit = lab.script(WAITS), resource.RLIM_INFINITY
    etcd = Etcd(lab) if trouble == "etcd is down" else None
    coordinator = lab.serve("--host-timeout", 12, *(["--store", etcd.url()] if etcd else []))
    a, b = lab.agents(script)
    a.wait_for("generation 0\n"), b.wait_for("generation 0\n")
    (c := lab.agent("c", script)).wait_for("as a spare")
    if etcd:
        etcd.kill(0)
    else:
        size = (lab.folder / "jobs.db-wal").stat().st_size
        resource.prlimit(coordinator.pid, resource.RLIMIT_FSIZE, (size, no_limit))
    c.signal(signal.SIGTERM)

    store = "etcd://" if etcd else "sqlite:"
    lab.status(until=lambda status: store in status["reason"])
    a.wait_for("nothing new is decided")
    assert store in lab.ask("restart", "job").exits(1).err
    # An agent whose stream breaks now must still get its barriers through.
    b.signal(signal.SIGSTOP)
    lab.status(until=lambda status: status["hosts"][1]["state"] == "unreachable")
    b.signal(signal.SIGCONT)
    (d := lab.agent("d", script)).wait_for(store)
    lab.cue("meet")
    a.wait_for("met"), b.wait_for("met")

    if etcd:
        etcd.start(0)
    else:
        resource.prlimit(coordinator.pid, resource.RLIMIT_FSIZE, (no_limit, no_limit))
    d.wait_for("as a spare")
    lab.cue("finish")
    assert a.exits(0).out == "generation 0\nmet\n"


def test_a_request_that_is_the_first_to_find_the_disk_full_is_answered(lab):
    coordinator = lab.serve()
    lab.agent("a", lab.script(WAITS), nnodes=1)
    # The last thing that a starting job stores.
    lab.status(until=lambda status: status["generations"][-1]["initialized"])
    size = (lab.folder / "jobs.db-wal").stat().st_size
    resource.prlimit(coordinator.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    assert "It has the request" in lab.ask("stop", "job").exits(1).err


def test_a_standbys_page_and_api_answer_503(lab):
    flags, urls = ("--store", Etcd(lab).url(), "--http", "127.0.0.1:0", "--insecure"), []
    for _ in range(2):
        coordinator = lab.serve(*flags, "--listen", f"127.0.0.1:{free_port()}")
        urls.append(coordinator.wait_for(r"http://[^/]+"))
    coordinator.wait_for("standing by")
    for path in ("/", "/api/jobs"):
        assert DIRECT.open(urls[0] + path).status == 200
        with pytest.raises(urllib.error.HTTPError, match="503"):
            DIRECT.open(urls[1] + path)


def test_a_coordinator_is_ready_for_a_rollout_once_it_has_reached_its_store(lab):
    leader, _, addresses = pair(lab, etcd := Etcd(lab))
    lab.address = f"127.0.0.1:{free_port()}"
    lab.serve("--store", f"etcd://127.0.0.1:{free_port()}")
    assert [is_ready(each, "readiness") for each in (*addresses, lab.address)] == [
        True,
        True,
        False,
    ]
    # Its agents still need it.
    etcd.kill(0)
    leader.wait_for("nothing new is decided")
    assert is_ready(addresses[0], "readiness")


def test_a_standby_with_another_token_is_refused(lab):
    etcd = Etcd(lab)
    lab.serve("--store", etcd.url(), env={"MESHCOORD_TOKEN": "ours"})
    serve = ("serve", "--listen", "127.0.0.1:0", "--store", etcd.url())
    lab.coordinator(*serve, env={"MESHCOORD_TOKEN": "theirs"}).is_refused("another token")


def test_an_etcd_that_comes_back_empty_is_begun_afresh(lab):
    etcd = Etcd(lab)
    coordinator = lab.serve("--store", etcd.url())
    lab.agent("a", lab.script(""), nnodes=1).exits(0)
    etcd.kill(0)
    shutil.rmtree(lab.folder / "m0.etcd")
    etcd.start(0)
    coordinator.wait_for("leading, in term 1", times=2)
    assert lab.ask("status").exits(0).out == "No jobs.\n"


def test_a_store_that_has_lost_terms_moves_past_those_that_an_agent_knows(lab):
    coordinator = lab.serve("--store", "sqlite:later.db")
    coordinator.signal(signal.SIGTERM), coordinator.exits(0)
    coordinator = lab.serve("--store", "sqlite:later.db")
    agent = lab.agent("a", lab.script(WAITS), nnodes=1)
    agent.wait_for("generation 0\n")
    coordinator.signal(signal.SIGTERM), coordinator.exits(0)
    # As if it had been restored from a backup.
    rewind = "import sqlite3; d = sqlite3.connect('later.db'); "
    rewind += "d.execute('UPDATE entries SET value = ? WHERE key = ?', (b'0', 'term')); d.commit()"
    lab.python("-c", rewind).exits(0)
    lab.serve("--store", "sqlite:later.db").wait_for("an agent has heard from term 2")
    lab.ask("restart", "job").exits(0)
    agent.wait_for("generation 1\n")


def test_an_agent_with_no_coordinator_exits_with_its_workers_result(lab):
    coordinator = lab.serve()
    script = lab.script("import cues; print('ready'); cues.wait('finish'); raise SystemExit(5)")
    agent = lab.agent("a", "--join-timeout", 5, script, nnodes=1)
    agent.wait_for("ready")
    coordinator.signal(signal.SIGKILL)
    agent.wait_for("The workers go on")
    lab.cue("finish")
    agent.exits(5)


def test_etcd_with_mutual_tls_and_a_user(lab):
    need_etcd()
    from aetcd import rpc

    authority = Authority(lab.folder, "etcd")
    cert, key = authority.issue("127.0.0.1")
    flags = (f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={authority.file}")
    etcd = Etcd(lab, flags=(*flags, "--client-cert-auth"), scheme="https")
    files = (file.read_bytes() for file in (authority.file, key, cert))
    with grpc.secure_channel(
        etcd.endpoints[0], grpc.ssl_channel_credentials(*files), [("grpc.enable_http_proxy", 0)]
    ) as channel:
        auth = rpc.AuthStub(channel)
        for name in ("root", "mesh"):
            auth.UserAdd(rpc.AuthUserAddRequest(name=name, password="p@ss word"))
            auth.RoleAdd(rpc.AuthRoleAddRequest(name=name))
            auth.UserGrantRole(rpc.AuthUserGrantRoleRequest(user=name, role=name))
        ours = {"permType": "READWRITE", "key": b"/test/", "range_end": b"/test0"}
        auth.RoleGrantPermission(rpc.AuthRoleGrantPermissionRequest(name="mesh", perm=ours))
        auth.AuthEnable(rpc.AuthEnableRequest())

    tls = authority.flags("coordinator", stem="--etcd")
    login = ("--etcd-password-file", lab.write("password", "p@ss word\n"))
    for url, more, complaint in [
        (etcd.url(), (), "it uses TLS. Give --etcd-ca"),
        (etcd.url(), tls[-2:], "it wants a client certificate"),
        (etcd.url(login="mesh:wrong@"), tls, "authentication failed"),
        (etcd.url("other", "mesh@"), tls + login, "permission denied"),
    ]:
        refused = lab.coordinator("serve", "--listen", lab.address, "--store", url, *more)
        assert "wrong" not in refused.is_refused(complaint).err

    coordinator = lab.serve("--store", etcd.url(login="mesh@"), *tls, *login)
    etcd.kill(0), etcd.start(0)  # It forgets who was logged in.
    lab.agent("a", lab.script(""), nnodes=1).exits(0)
    assert "p@ss" not in coordinator.err


def test_etcd_with_no_compaction_is_warned_of_at_the_start_and_well_before_it_is_full(lab):
    etcd = Etcd(lab, flags=["--quota-backend-bytes=16777216"])
    coordinator = lab.serve("--store", etcd.url())
    coordinator.wait_for("etcd has never been compacted")
    assert "has used" not in coordinator.err
    script = lab.script("""
        import os, time, meshcoord
        session = meshcoord.init(runtime="torch")
        for number in range(22):
            session.decide(f"value-{number}", lambda: os.urandom(2**18).hex()), time.sleep(0.1)
    """)
    lab.start(BIN / "meshrun", "--coordinator", lab.address, script).exits(0)
    coordinator.wait_for("etcd has used over [567]0% of its quota of 16.0 MiB")
