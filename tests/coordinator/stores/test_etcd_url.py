from urllib.parse import quote

from hypothesis import given
from hypothesis import strategies as st

from meshcoord_coordinator.stores.etcd.url import EtcdUrl
from tests.support.fuzzing import made_of, refusal_allowed


@given(made_of("user", ":", "@", "a:2379", ",", "/", "%", "[::1]"))
def test_a_store_url_reads_back_the_same_less_its_login(text):
    with refusal_allowed():
        url = EtcdUrl.parse(f"etcd://{text}")
        again = EtcdUrl.parse(str(url))
        assert (again.endpoints, again.prefix, again.user) == (url.endpoints, url.prefix, "")


@given(st.text(min_size=1).filter(str.isprintable))
def test_any_password_can_be_written_and_is_never_shown(password):
    url = EtcdUrl.parse(f"etcd://me:secret{quote(password, safe='')}@a,b:1/p")
    assert url.password == f"secret{password}"
    assert "secret" not in f"{url} {url!r}"
