import socket

import pytest

from meshcoord_agent.config import hostnames


@pytest.mark.parametrize(
    ("hostname", "endpoint", "is_ours"),
    [
        ("gpu1.rack1", "gpu1", True),
        ("gpu1", "gpu1.rack1", True),
        ("gpu1.rack2", "gpu1.rack1", False),
        ("10.0.0.2", "10.0.0.1", False),
    ],
)
def test_an_endpoint_is_ours_by_name_only_if_the_names_agree(
    monkeypatch, hostname, endpoint, is_ours
):
    monkeypatch.setattr(socket, "gethostname", lambda: hostname)
    monkeypatch.setattr(hostnames, "ips_of", lambda host: [])
    assert hostnames.is_this_machine(endpoint) is is_ours
