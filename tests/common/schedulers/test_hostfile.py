import pytest
from hypothesis import given

from meshcoord_common.schedulers.hostfile import read_hostfile
from meshcoord_protocol.errors import UsageError
from tests.support.fuzzing import made_of, refusal_allowed


@pytest.fixture
def hostfile(tmp_path):
    def hostfile(data):
        (path := tmp_path / "hosts").write_bytes(data)
        return [(host.id, host.devices, host.topology) for host in read_hostfile(path, None)]

    return hostfile


@pytest.mark.parametrize(
    "data",
    [
        b"a slots=2\nb slots=2",
        b"\xef\xbb\xbf# ours\r\n\r\n a\tslots = 2  # first\r\nb SLOTS=2 max_slots=4\r\n",
        "a\u00a0slots=2\nb slots=2\n".encode("utf-16"),
        b"a:2\rme@b:2\r",
        b"a\nb\na\nb\n",
        b"a:1\nb:2\na:1\n",
        b"a 1\nb\t2 # LSF\na 1\n",
        b"a 2 b 2",
        b"a a b b",
        b"a:2:ifhn=x\nb:2",
        b"a 2 all.q@a UNDEFINED\nb 2 all.q@b 0,0:0,1\n",
    ],
)
def test_hostfiles_as_people_save_them(hostfile, data):
    assert hostfile(data) == [("a", 2, ""), ("b", 2, "")]


@pytest.mark.parametrize(
    "line",
    [
        "b slots=x",
        "b slots=0",
        "b slot=2",
        "b 0",
        "b 2 3",
        "2 b",
        "b 2 slots=2",
        "b,slots=2",
        "a slots=2",
        "b slots=999",
    ],
)
def test_a_bad_line_is_named(hostfile, line):
    with pytest.raises(UsageError, match=f"(?s)hosts, line 3: .*{line}"):
        hostfile(f"a slots=2 topology=z/r\n\n{line}\n".encode())


@given(made_of("n", "[1-3]", " ", "\n", "slots=", "topology=", "z/r", ":", "#", "\ufeff", "\r"))
def test_any_hostfile_is_read_or_refused(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "hosts").write_text(text)
    with refusal_allowed():
        hosts = read_hostfile(file, None)
        assert len({host.id for host in hosts}) == len(hosts) > 0
