"""Agents that know only a balancer or a proxy, behind which a coordinator or a host dies."""

import signal

import pytest

from tests.support.etcd import Etcd
from tests.support.harness import free_port
from tests.support.nginx import start_nginx
from tests.support.proxy import Proxy

pytestmark = [pytest.mark.faults, pytest.mark.frameworks(False)]

WORKS = "import cues; print('working'); cues.wait('finish')"


def start_with_a_spare(lab, balancer):
    flags = ("--coordinator", balancer, "--no-warm", lab.script(WORKS))
    a, b = lab.agents(*flags)
    a.wait_for("working"), b.wait_for("working")
    (spare := lab.agent("c", *flags)).wait_for("as a spare")
    return a, b, spare


def outlive_the_leader(lab, coordinators, agents):
    coordinators[0].signal(signal.SIGSTOP)
    coordinators[1].wait_for("leading, in term 2")
    status = lab.status(until=lambda it: all(h["state"] != "unreachable" for h in it["hosts"]))
    assert (status["generation"], len(status["hosts"])) == (0, 3)
    lab.cue("finish")
    assert [agent.exits(0).out for agent in agents] == ["working\n", "working\n", ""]
    assert "lost" not in coordinators[1].err


@pytest.mark.parametrize("kind", ["TCP", "HTTP/2"])
def test_no_host_is_lost_while_a_balancer_still_leads_to_the_dead_leader(lab, kind):
    etcd, addresses, coordinators = Etcd(lab), [f"127.0.0.1:{free_port()}" for _ in "ab"], []
    for lab.address in addresses:
        # The follower's pointer is of no use, as from outside a cluster.
        nowhere = f"127.0.0.1:{free_port()}"
        coordinators.append(lab.serve("--store", etcd.url(), "--advertise", nowhere))
    dead, alive = addresses
    proxy = Proxy(dead)
    agents = start_with_a_spare(
        lab, proxy.address if kind == "TCP" else start_nginx(lab, dead, alive)
    )

    proxy.upstreams[:] = [dead] * 9 + [alive]
    outlive_the_leader(lab, coordinators, agents)
    proxy.close()


@pytest.mark.parametrize("kind", ["balancer", "sidecar"])
def test_a_dead_host_is_noticed_behind_a_proxy_that_answers_pings(lab, kind):
    # The coordinator sees the very IP and port that the agents say they have used.
    sidecar = {
        "address": lab.address.replace("127.0.0.1", "127.0.0.2"),
        "directives": "grpc_set_header x-forwarded-proto http;",
    }
    proxy = start_nginx(lab, lab.address, **(sidecar if kind == "sidecar" else {}))
    # An agent outlasts the proxy's own errors.
    lab.coordinator("token").exits(0)
    early = lab.meshrun("--coordinator", proxy, "--no-python", "true")
    early.wait_for("Waiting up to")
    coordinator = lab.serve("--host-timeout", 4)
    early.exits(0)
    a, b, spare = start_with_a_spare(lab, proxy)
    b.signal_all(signal.SIGSTOP)
    a.wait_for("generation 0 failed: host b was lost: no contact for 4 s")
    spare.wait_for("working")
    lab.cue("finish")
    a.exits(0), spare.exits(0)
    assert coordinator.err.count(": lost: ") == 1
    b.signal_all(signal.SIGKILL)


def test_hosts_that_a_follower_has_sent_past_the_proxy_find_their_way_back_through_it(lab):
    etcd, addresses, coordinators = Etcd(lab), [f"127.0.0.1:{free_port()}" for _ in "ab"], []
    for lab.address in addresses:
        coordinators.append(lab.serve("--store", etcd.url(), "--advertise", lab.address))
    leader, follower = addresses
    service = Proxy(follower)
    agents = start_with_a_spare(lab, start_nginx(lab, service.address))

    service.upstreams[:] = [leader] * 9 + [follower]
    outlive_the_leader(lab, coordinators, agents)
    service.close()
