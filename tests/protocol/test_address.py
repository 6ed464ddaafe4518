import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_protocol.address import Address, parse_addresses
from meshcoord_protocol.errors import UsageError
from tests.support.fuzzing import made_of, refusal_allowed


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


@given(made_of("node", ".", ":", "[", "]", "::1", ",", " ", "%"))
def test_addresses_read_back_the_same(text):
    with refusal_allowed():
        addresses = parse_addresses(text)
        assert parse_addresses(",".join(map(str, addresses))) == addresses


@given(st.ip_addresses(), st.integers(0, 2**16 - 1))
def test_every_ip_is_an_address(ip, port):
    assert ipaddress.ip_address(Address.parse(str(Address(str(ip), port))).host) == ip
