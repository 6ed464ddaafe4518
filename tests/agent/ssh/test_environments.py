"""What a module or conda has set is passed on, and no secret that it reads or speaks of."""

import pytest

from meshcoord_agent.ssh.variables import variables_to_pass
from tests.agent.ssh.test_targets import flags_of
from tests.agent.ssh.test_variables import passed

LUA = """
help([==[Set SECRET first, or put
setenv("SECRET", "yours") in a module of your own]==])
if os.getenv("COURSE") then setenv("SECRET", "shared") end
if not os.getenv("SECRET") then LmodMessage("no SECRET") end
if mode() == "load" then setenv("A", os.getenv("SECRET")) end
prepend_path{'B', "/SECRET", priority=10}
setenv("SECRET" .. "_FILE", "/key")
remove_path( "C" , "/old")
setenv("TMPDIR", "/scratch")
"""
TCL = """#%Module
proc ModulesHelp {} {
    puts stderr {In csh, {first} run:
setenv SECRET yours
    }
    puts stderr "Or \\"this\\":
setenv SECRET yours"
}
# setenv SECRET ""
module-whatis "setenv SECRET first"
if {[module-info mode load]} { setenv A $env(SECRET) }
prepend-path --delim { } B SECRET
  append-path -d , --duplicates C /new
"""
SHELL = """
# SECRET=yours
if [ -z "${SECRET:=}" ]; then echo "First run
  export SECRET=yours"; fi; A=$SECRET  # not SECRET=yours
cat <<'END'
export SECRET=yours
END
export D=$(printf '%s' x) B="$SECRET,"
_tc_activation activate "C,-O2 ${SECRET}"
"""


@pytest.fixture(autouse=True)
def users_own(monkeypatch):
    values = {"A": "/tmp/mine", "B": ".:/y:/usr", "C": "", "SECRET": "/k3Y/9z", "TMPDIR": "/tmp"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)


def those_passed():
    return {"A", "B", "C", "SECRET", "TMPDIR"} & passed().keys()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("12.4.lua", LUA),
        ("12.4", TCL),
        ("etc/conda/activate.d/gcc.sh", SHELL),
        ("conda-meta/state", '{"env_vars": {"A": "", "B": "", "C" : "", "SECRET": "***unset***"}}'),
    ],
    ids=["lua", "tcl", "shell", "json"],
)
def test_in_its_files(monkeypatch, tmp_path, name, text):
    (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    monkeypatch.setenv("_LMFILES_", "" if "conda" in name else f"/gone:{file}")
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path))
    assert those_passed() == {"A", "B", "C"}


def test_a_value_that_may_be_secret_stays_behind_and_the_user_is_told(monkeypatch, tmp_path):
    (file := tmp_path / "gcc").write_text("setenv A {-O2}\n# setenv SECRET yours")
    monkeypatch.setenv("SECRET", "/usr/bin/curl -u me:k3Y")
    monkeypatch.setenv("_LMFILES_", str(file)), monkeypatch.setenv("A", "-O2")
    said = []
    assert {"A", "SECRET"} & variables_to_pass(flags_of(), said.append).keys() == {"A"}
    assert "SECRET" in variables_to_pass(flags_of("--export=SECRET"), said.append)
    assert [line.partition(",")[0] for line in said] == ["warning: not passing on SECRET"]


@pytest.mark.parametrize(
    ("setting", "goes"),
    [
        ("A_PATH=me:k3Y@nas:/usr/me", False),
        ("A=-Dpassword=k3Y,-Xloggc:/tmp/gc.log", False),
        ("A=/var/run/postgresql?user=me&password=k3Y", False),
        ("A=/tmp/cert.p12;k3Y", False),
        ("A=/tmp/cert.p12:k3.Y", False),
        ("A_PATH=/tmp/cert.p12:k3.Y", False),
        ("A_PATH=me:k3Y:/usr/db", False),
        ("A_PATH=https://host/hooks/k3Y:/usr/lib", False),
        ("A=#=,.", False),
        ("A=gomp", False),
        ("A=/gone/include:{tmp}/me@site/My Projects/new:", True),
        ("A=/usr/gone/*:./sty//:../include:~/R/library:libgomp.so.1", True),
    ],
)
def test_every_entry_of_a_list_must_be_a_path(monkeypatch, tmp_path, setting, goes):
    (tmp_path / "me@site/My Projects").mkdir(parents=True)
    name, _, value = setting.format(tmp=tmp_path).partition("=")
    (file := tmp_path / "site").write_text(f"# export {name}=libgomp.so.1, as https://site says")
    monkeypatch.setenv("_LMFILES_", str(file)), monkeypatch.setenv(name, value)
    assert (name in passed()) == goes


def test_of_a_conda_environment_that_another_is_stacked_on(monkeypatch, tmp_path):
    (scripts := tmp_path / "base/etc/conda/activate.d").mkdir(parents=True)
    (scripts / "java.sh").write_text("export A=$CONDA_PREFIX/jvm")
    monkeypatch.setenv("CONDA_PREFIX_1", str(tmp_path / "base"))
    (
        monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "mine")),
        monkeypatch.setenv("CONDA_SHLVL", "2"),
    )
    assert those_passed() == set()
    monkeypatch.setenv("CONDA_STACKED_2", "true")
    assert those_passed() == {"A"}


def test_a_conda_prefix_that_cannot_be_read_sets_nothing(monkeypatch):
    monkeypatch.setenv("CONDA_PREFIX", "/usr/" + "a" * 300)
    assert those_passed() == set()


def test_condas_tokens_and_the_values_that_it_has_replaced_stay_behind(monkeypatch):
    for name in (names := {"CONDA_BACKUP_API_KEY", "CONDA_TOKEN", "CONDA_DEFAULT_ENV"}):
        monkeypatch.setenv(name, "k3Y")
    assert names & passed().keys() == {"CONDA_DEFAULT_ENV"}


@pytest.mark.parametrize(
    ("variable", "shown"),
    [
        ("LMOD_CMD", 'help([[\nsetenv SECRET x\n]])\nsetenv("A","/")\nprepend_path{"B","/"}\n'),
        ("MODULES_CMD", "module-whatis\t{setenv SECRET x}\nsetenv\t\tA /\nappend-path\t-d , B /\n"),
    ],
)
def test_under_a_name_that_it_computes(monkeypatch, tmp_path, variable, shown):
    """The lines are in the forms of Lmod 8.6 and Environment Modules 5.2."""
    script = f"#!/bin/sh\n[ \"$*\" = 'sh show a/1 b' ] && printf '{shown}' >&2"
    (program := tmp_path / "module").write_text(script)
    program.chmod(0o755)
    monkeypatch.setenv(variable, str(program)), monkeypatch.setenv("LOADEDMODULES", "a/1:b")
    assert those_passed() == {"A", "B"}
