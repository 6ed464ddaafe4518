from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_common.rpc import credentials
from meshcoord_common.rpc.credentials import ensure_token, find_token
from meshcoord_protocol.errors import UsageError
from tests.support.fuzzing import refusal_allowed


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("MESHCOORD_TOKEN", raising=False)


def test_racing_coordinators_make_one_private_token(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        tokens = set(pool.map(lambda _: ensure_token(), range(8)))
    [file] = (tmp_path / ".config/meshcoord").iterdir()
    assert tokens == {file.read_text().strip()}
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_named_file_beats_the_variable_which_beats_the_default_file(tmp_path, monkeypatch):
    ensure_token()
    monkeypatch.setenv("MESHCOORD_TOKEN", "from-variable")
    (named := tmp_path / "named").write_bytes(b"\xef\xbb\xbffrom-file\r\n")
    assert (find_token(), find_token(named)) == ("from-variable", "from-file")


def test_a_malformed_token_is_refused_without_being_shown(tmp_path):
    (file := tmp_path / "token").write_text("two secrets")
    with pytest.raises(UsageError, match="must be one word") as refusal:
        find_token(file)
    assert "secrets" not in str(refusal.value)


@given(st.binary(max_size=20))
def test_any_token_file_is_read_or_refused(tmp_path_factory, data):
    (file := tmp_path_factory.getbasetemp() / "token").write_bytes(data)
    with refusal_allowed():
        assert credentials.find_token(file).isascii()
