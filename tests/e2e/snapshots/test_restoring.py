"""Which step is restored, from where, and what operators are told of it."""

import json
import os
import signal
import ssl
import struct

import psutil
import pytest

from tests.support.certificates import Authority
from tests.support.harness import LONG_LAST_CALL, wait_until

pytestmark = pytest.mark.faults


def kill_a_worker(counting, generation, ranks=2):
    os.kill(counting.restored(generation, ranks)[0]["pid"], signal.SIGKILL)


def damage(counting, host, value):
    """Change a byte of each buffer whose first array is full of this value."""
    hit = 0
    for path in counting.buffers(host):
        with path.open("r+b", buffering=0) as buffer:
            if buffer.read(8) == struct.pack("d", value):
                hit += buffer.write(b"!")
    assert hit == 1


def test_a_spare_gets_a_lost_hosts_state_and_every_report_says_so(lab, counting):
    lab.serve("--host-timeout", 2)
    counting.start("abc", "--spares", 1)
    status = counting.run_until(3)
    assert 4 * 800_000 < status["snapshot"]["bytes"] < 4 * 810_000
    assert (
        "snapshot  step 3, 3.1 MiB, copied to 1 other host" in lab.ask("status", "job").exits(0).out
    )
    first, second = (rank["host"] for rank in status["ranks"])
    [spare] = set("abc") - {first, second}
    counting.put("order-0", "done = 5")
    lab.status(until=lambda status: status["progress"] and status["progress"]["step"] == 5)

    counting.agents[second].signal_all(signal.SIGKILL)
    assert [(got["step"], got["own"]) for got in counting.restored(1)] == [(3, [3]), (3, [1003])]
    account = f"restored step 3 from memory, with state sent from {first} to {spare}; 2 steps lost"
    counting.agents[spare].wait_for(account)
    assert lab.why()["steps_lost"] == 2
    assert account in lab.ask("why", "job").exits(0).out
    assert [each["steps_lost"] for each in lab.status()["generations"]] == [2, None]


def test_a_bad_copy_gives_way_to_another_then_to_an_older_step_then_to_none(lab, counting):
    lab.serve()
    counting.start("ab")
    counting.run_until(1)
    first, second = (rank["host"] for rank in counting.run_until(2)["ranks"])
    counting.put("until", "0")

    damage(counting, first, 2)
    kill_a_worker(counting, 0)
    assert [(got["step"], got["own"]) for got in counting.restored(1)] == [(2, [2]), (2, [1002])]
    assert "this host's copy of step 2 is damaged" in counting.agents[first].err

    damage(counting, first, 2), damage(counting, second, 2)
    kill_a_worker(counting, 1)
    assert [(got["step"], got["own"]) for got in counting.restored(2)] == [(1, [1]), (1, [1001])]

    damage(counting, first, 1001), damage(counting, second, 1001)
    kill_a_worker(counting, 2)
    assert [(got["step"], got["own"]) for got in counting.restored(3)] == [(None, [0])] * 2
    counting.agents[first].wait_for("no snapshot restored: step . can't be read: there is no good")


def test_a_snapshot_is_passed_over_after_two_failures_of_the_scripts_own(lab, counting):
    lab.serve()
    counting.start("a", nnodes=1)
    counting.run_until(2, copies=0)
    counting.put("until", "0")
    failures = ["1 / 0", "open('missing')", "1 / 0", "raise TimeoutError", "os._exit(3)"]
    for generation, failure in reversed(list(enumerate(failures))):
        counting.put(f"order-{generation}", failure)
    assert [counting.restored(n, 1)[0]["step"] for n in range(1, 6)] == [2, 2, 2, 2, 1]
    counting.agents["a"].wait_for("step 1 from .*, since the script kept failing, and got no")

    lab.ask("restart", "job", "--discard-snapshots").exits(0)
    assert counting.restored(6, 1)[0]["step"] is None
    counting.agents["a"].wait_for("no snapshot restored: an operator discarded the snapshots")


@pytest.mark.parametrize("how", ["drain", "SIGTERM"])
def test_a_host_that_leaves_hands_its_state_over_even_with_no_copies(lab, counting, how):
    lab.serve()
    counting.start("a", "--snapshot-copies", 0, nnodes=1)
    counting.run_until(3, copies=0)
    assert not [
        c for c in psutil.Process(counting.agents["a"].pid).net_connections() if not c.raddr
    ]
    counting.start("b", "--snapshot-copies", 0, nnodes=1)
    counting.agents["b"].wait_for("spare")
    if how == "drain":
        lab.ask("drain", "job", "a").exits(0)
    else:
        counting.agents["a"].signal(signal.SIGTERM)
    assert [(got["step"], got["own"]) for got in counting.restored(1, 1)] == [(3, [3])]


def test_two_copies_outlast_two_hosts_and_a_coordinator(lab, counting):
    coordinator = lab.serve("--host-timeout", 2)
    flags = ("--snapshot-copies", 2, LONG_LAST_CALL)
    counting.start("abc", *flags, nnodes="1:3", env={"OWN_DTYPE": "int64"})
    counting.run_until(2, copies=2)
    coordinator.signal(signal.SIGKILL)
    coordinator.exits(-signal.SIGKILL)
    for host in "ab":
        counting.agents[host].signal_all(signal.SIGKILL)
    lab.serve("--host-timeout", 2)

    [got] = counting.restored(1, 1)
    assert (got["step"], got["same"], got["own"]) == (2, [2], [0])
    counting.agents["c"].wait_for("left these as the script made them, since they .*: own")


def test_with_no_copy_of_a_lost_host_all_get_none_and_the_reason(lab, counting):
    lab.serve("--host-timeout", 2)
    counting.start("abc", "--spares", 1, "--snapshot-copies", 0)
    first, second = (rank["host"] for rank in counting.run_until(2, copies=0)["ranks"])
    counting.agents[second].signal_all(signal.SIGKILL)
    assert [(got["step"], got["own"]) for got in counting.restored(1)] == [(None, [0])] * 2
    counting.agents[first].wait_for("no step is whole: step 2 lacks the state of 1 of 2 hosts")
    assert lab.why()["steps_lost"] is None


def test_copies_go_over_tls_when_the_job_has_it(lab, counting):
    authority = Authority(lab.folder, "ours")
    trusting = ("--tls-ca", authority.file)
    lab.serve(*authority.flags("127.0.0.1")[:4])
    counting.start("ab", *trusting)
    counting.put("until", "1")

    def snapshot():
        asked = lab.ask("status", "job", "--json", *trusting)
        return asked.popen.wait() == 0 and json.loads(asked.out)["snapshot"]

    wait_until(lambda: (snapshot() or {}).get("copies"))
    [port] = [
        c.laddr for c in psutil.Process(counting.agents["a"].pid).net_connections() if not c.raddr
    ]
    assert "BEGIN CERTIFICATE" in ssl.get_server_certificate(port)
