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
        assert rdzv_conf.read_rdzv_conf(torchrun_flags.settings(text), print).join_timeout > 0
