import asyncio
import socket
from urllib.parse import quote

import pytest

from meshcoord_coordinator.rpc.disconnect_probe import DisconnectProbe


@pytest.mark.parametrize(
    ("listens_on", "peer", "other"),
    [
        ("127.0.0.1", "ipv4:127.0.0.1", "ipv4:127.0.0.2"),
        ("::ffff:127.0.0.1", "ipv4:127.0.0.1", "ipv4:127.0.0.2"),
        ("::1", "ipv6:" + quote("[::1]", safe=":"), "ipv6:" + quote("[fe80::1%eth0]", safe=":")),
    ],
)
def test_only_the_peer_whose_connection_we_closed_was_silent(listens_on, peer, other):
    try:
        server = socket.socket(socket.AF_INET6 if ":" in listens_on else socket.AF_INET)
        server.bind((listens_on, 0))
    except OSError:
        pytest.skip("this machine has no IPv6")
    server.listen()
    with server, socket.create_connection(server.getsockname()[:2]) as client:
        probe, port = DisconnectProbe(server.getsockname()[1]), client.getsockname()[1]
        with server.accept()[0]:
            assert not asyncio.run(probe.was_silent(f"{peer}:{port}"))
        assert asyncio.run(probe.was_silent(f"{peer}:{port}"))
        assert not asyncio.run(probe.was_silent(f"{other}:{port}"))
