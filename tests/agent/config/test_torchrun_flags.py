import pytest
from hypothesis import given

from meshcoord_agent.config import rdzv_conf, torchrun_flags
from meshcoord_common.cli import commandline
from tests.support.fuzzing import made_of, refusal_allowed


@given(made_of(":", " ", ".", "e", "inf", "nan", "_"))
def test_numbers_on_the_command_line(text):
    with refusal_allowed():
        assert min(torchrun_flags.host_range(text)) >= 0
    with refusal_allowed():
        assert 0 < commandline.seconds(text) < float("inf")


@given(made_of(",", ":", "=", "auto", "SIGUSR1", "is_host", "join_timeout", " "))
def test_torchruns_flags(text):
    for name in ("device_count", "streams", "local_ranks", "filters", "signals"):
        with refusal_allowed():
            assert getattr(torchrun_flags, name)(text) is not None
    with refusal_allowed():
        assert read_conf(text, "c10d").join_timeout > 0


def read_conf(text, backend):
    return rdzv_conf.read_rdzv_conf(torchrun_flags.settings(text), backend, print)


@pytest.mark.parametrize(
    ("text", "backend", "seconds"),
    [
        ("'join_timeout=5,timeout=5'", "c10d", 5),
        ('"timeout=5"', "static", 5),
        (" join_timeout = 900 , use_libuv=0, a.b-c=d=e", "c10d", 900),
        ("timeout=5,read_timeout=5", "c10d", 600),
        ("timeout=never", "c10d", 600),
        ("join_timeout=5", "static", 600),
        ("timeout=3600", "c10d", 3600),
    ],
)
def test_only_a_key_that_torchrun_reads_can_shorten_the_wait_or_be_refused(text, backend, seconds):
    assert read_conf(text, backend).join_timeout == seconds
