"""TLS and mutual TLS, for gRPC and the web port."""

import json
import ssl
import urllib.error
import urllib.request

import psutil
import pytest

from tests.support.certificates import Authority

pytestmark = pytest.mark.frameworks(False)


@pytest.fixture
def authority(lab):
    return Authority(lab.folder, "ours")


def get(url, context=None, token=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=60) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as refusal:
        return refusal.code, json.load(refusal)


def test_a_job_runs_over_tls_and_each_mistake_is_named(lab, authority):
    script, trusting = lab.script("print('ran')"), ("--tls-ca", authority.file)
    lab.serve(*authority.flags("127.0.0.1")[:4])
    assert lab.agent("a", *trusting, script, nnodes=1).exits(0).out == "ran\n"
    assert "succeeded" in lab.ask("status", *trusting).exits(0).out

    stranger, by_name = (
        Authority(lab.folder, "theirs"),
        lab.address.replace("127.0.0.1", "localhost"),
    )
    lab.agent("a", script).is_refused("it uses TLS. Give --tls-ca")
    lab.ask("status").is_refused("it uses TLS. Give --tls-ca")
    lab.agent("a", "--tls-ca", stranger.file, script).is_refused("can't be trusted")
    lab.agent("a", "--coordinator", by_name, *trusting, script).is_refused("Hostname mismatch")
    lab.ask("status", *trusting, "--insecure").is_refused("it needs a token")


def test_a_client_that_asks_for_tls_never_talks_without_it(lab, authority):
    lab.serve()
    lab.ask("status", "--tls-ca", authority.file).is_refused("it doesn't use TLS")


def test_mutual_tls_guards_both_ports_and_the_token_is_still_needed(lab, authority):
    coordinator = lab.serve(*authority.flags("127.0.0.1"), "--http", "127.0.0.1:0")
    script, ours = lab.script(""), authority.flags("agent")
    foreign = (*Authority(lab.folder, "theirs").flags("agent")[:4], *ours[4:])
    lab.agent("a", *ours, script, nnodes=1).exits(0)
    for flags in (ours[4:], foreign):
        lab.agent("a", *flags, script).is_refused("it wants a client certificate")

    url = coordinator.wait_for(r"https://[^/]+")
    token = lab.coordinator("token").exits(0).out.strip()
    context = ssl.create_default_context(cafile=authority.file)
    with pytest.raises(OSError):  # noqa: PT011
        get(f"{url}/healthz", context)
    context.load_cert_chain(ours[1], ours[3])
    assert get(f"{url}/healthz", context) == (200, {"leading": True})
    assert get(f"{url}/readyz", context)[0] == 200
    for path in ("/api/jobs", "/api/jobs/job", "/nothing"):
        assert get(url + path, context, "wrong")[0] == 401
    assert get(f"{url}/api/jobs/job", context, token)[1]["ranks"][0]["host"] == "a"
    assert get(f"{url}/api/jobs/jab", context, token)[0] == 404
    assert token not in coordinator.err


def test_an_embedded_coordinator_serves_tls_with_the_agents_own_flags(lab, authority):
    script, flags = lab.script(""), authority.flags("127.0.0.1")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": lab.address.partition(":")[2]}
    first = lab.meshrun(
        "--job", "job", "--nnodes", 2, "--node-rank", 0, *flags, script, env=meeting
    )
    lab.agent("plain", script).is_refused("it uses TLS")
    for each in psutil.Process(first.pid).net_connections():
        if each.status == "LISTEN":  # The shared port, and gRPC's own behind it.
            asking = lab.coordinator("status", "--coordinator", f"127.0.0.1:{each.laddr.port}")
            asking.is_refused("it uses TLS")
    lab.agent("b", *flags, script).exits(0), first.exits(0)
