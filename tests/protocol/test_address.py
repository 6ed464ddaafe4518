import pytest

from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import UsageError


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [("node1", "node1", 29400), ("10.0.0.1:80", "10.0.0.1", 80), ("[::1]:7", "::1", 7)],
)
def test_addresses_are_read(text, host, port):
    assert Address.parse(text) == Address(host, port) == Address.parse(str(Address(host, port)))


@pytest.mark.parametrize("text", ["", ":80", "a:", "a:b", "a:65536", "http://a:1", "::1", "a..b"])
def test_a_bad_address_is_shown_the_right_form(text):
    with pytest.raises(UsageError, match="Write HOST:PORT"):
        Address.parse(text)


def test_a_bare_port_is_not_taken_for_a_host():
    with pytest.raises(UsageError, match="Write HOST:PORT"):
        Address.parse("29401")
