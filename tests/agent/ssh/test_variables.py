import pytest

from meshcoord_agent.ssh.variables import variables_to_pass
from meshcoord_protocol.errors import UsageError
from tests.agent.ssh.test_targets import flags_of


def passed(*line):
    return variables_to_pass(flags_of(*line), lambda _: None)


def test_the_token_and_this_machines_gpus_are_not_passed_on(monkeypatch):
    for name in (names := {"MESHCOORD_TOKEN", "CUDA_VISIBLE_DEVICES", "PYTHONHOME", "JAX_X"}):
        monkeypatch.setenv(name, "1")
    assert names & passed().keys() == {"JAX_X"}
    assert passed("--export=CUDA_VISIBLE_DEVICES")["CUDA_VISIBLE_DEVICES"] == "1"
    with pytest.raises(UsageError, match="'TYPO', which is not set"):
        passed("--export=JAX_X,TYPO")


def test_an_exported_value_runs_on_to_the_next_setting(monkeypatch):
    monkeypatch.setenv("A", "0")
    assert [passed("--export=A,B=1,2,C=x=y")[name] for name in "ABC"] == ["0", "1,2", "x=y"]


def test_deepspeeds_variables_beside_a_hostfile_are_read_as_people_save_them(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/home/me")
    text = "\ufeffA=1\r\n\r\n# why\r\nexport B=\"x y\"\r\nC=$HOME/a=b\r\nD='$HOME'\r\nE=0"
    (file := tmp_path / ".deepspeed_env").write_bytes(text.encode())
    found = passed(f"--hostfile={tmp_path}/hosts", "--export=E=mine")
    assert [found[name] for name in "ABCDE"] == ["1", "x y", "/home/me/a=b", "$HOME", "mine"]
    file.write_text('A=1  # for now\nB="x #y"\nC=${A}0\nD=~/hf\nE=/lib:$E\n')
    found = passed(f"--hostfile={tmp_path}/hosts")
    assert [found[name] for name in "ABCDE"] == ["1", "x #y", "10", "/home/me/hf", "/lib"]
    file.write_text("A= # off\nB=~/a:~/b\nC = '{\"a\": 1}'\nD=a#b\nE=x y")
    found = passed(f"--hostfile={tmp_path}/hosts")
    expected = ["", "/home/me/a:/home/me/b", '{"a": 1}', "a#b", "x y"]
    assert [found[name] for name in "ABCDE"] == expected
    file.write_text('A="$A --dump=/x"\nB=a:${B}:b\nC="$C;8.0;9.0"\nD=--x=1 --y=2\nE=$E,ib')
    found = passed(f"--hostfile={tmp_path}/hosts")
    assert [found[name] for name in "ABCDE"] == ["--dump=/x", "a:b", "8.0;9.0", "--x=1 --y=2", "ib"]
    lines = ("INFO;", "1 B=1", "1; export B=2", "1 && B=2")
    for value in ('"$HOME"/x', "${HOME:-d}", r"\$HOME", "$(id)", "`id`", "a$$b", "'a'b", *lines):
        file.write_text(f"A={value}")
        with pytest.raises(UsageError, match=r"line 1 of \S+ needs a shell"):
            passed(f"--hostfile={tmp_path}/hosts")
    file.write_text("A=$TYPO/data")
    with pytest.raises(UsageError, match=r"uses \$TYPO, which is not set"):
        passed(f"--hostfile={tmp_path}/hosts")
    file.write_text("A=1\nmodule load cuda\n")
    with pytest.raises(UsageError, match=r"line 2 of \S+ is not NAME=VALUE"):
        passed(f"--hostfile={tmp_path}/hosts")
