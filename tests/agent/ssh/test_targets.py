import pytest

from meshcoord_agent.cli import meshrun
from meshcoord_agent.config.flags import Flags
from meshcoord_agent.ssh.merged_messages import MergedMessages
from meshcoord_agent.ssh.targets import read_targets, size_of_job
from meshcoord_protocol.errors import UsageError


def flags_of(*line):
    return Flags(**meshrun.make_context("meshrun", [*line, "train.py"]).params)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (["--hosts=-oProxyCommand=x"], "is not a host's name"),
        (["--hosts=a,-F"], "is not a host's name"),
        (["--hosts=-l@a"], "is not a host's name"),
        (["--hosts=a;b"], "is not a host's name"),
        (["--hosts=a:22"], "is not a host's name"),
        (["--hosts=a,me@a"], "more than once"),
        (["--hosts=n[1-513]"], "from 1 to 512"),
        (["--hosts="], "names no host"),
        (["--hosts=a", "--node-rank=0"], "--node-rank can't be used"),
        (["--hosts=a", "--hostfile=f"], "together"),
        (["--hosts=a,b", "--nnodes=3"], "the list has 2 hosts"),
    ],
)
def test_a_list_that_cannot_work_is_refused(line, complaint):
    with pytest.raises(UsageError, match=complaint):
        size_of_job(flags := flags_of(*line), len(read_targets(flags)))


def test_the_hosts_and_the_commands_come_from_no_variable(monkeypatch):
    for name in ("HOSTS", "HOSTFILE", "ON_EVENT", "HEALTH_CHECK"):
        monkeypatch.setenv(f"MESHCOORD_{name}", "x")
    flags = flags_of()
    assert [flags.hosts, flags.hostfile, flags.on_event, flags.health_check] == [None] * 4


def test_a_hostfiles_user_and_port_are_for_ssh(tmp_path):
    (file := tmp_path / "hosts").write_text("me@a\nb port=2222 user=you slots=2")
    targets = read_targets(flags_of(f"--hostfile={file}"))
    assert [(t.login, t.devices) for t in targets] == [("me@a", None), ("ssh://you@b:2222", 2)]


def test_a_message_is_said_once_for_all_hosts_and_again_when_one_repeats_it():
    said = []
    messages = MergedMessages(lambda text, _: said.append(text))
    for host in ("n1", "n2"):
        messages.add(0, host, "cold", False, is_jobs=False)
    for host in ("n1", "n2", "n2", "n1"):
        messages.add(0, host, "stuck", False, is_jobs=True)
    assert said == ["n[1-2]: cold", "stuck", "stuck"]
