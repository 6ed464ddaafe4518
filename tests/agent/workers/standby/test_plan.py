import pytest

from meshcoord_agent.preload import command
from meshcoord_agent.preload.certain_imports import certain_imports
from meshcoord_agent.preload.script import Script
from meshcoord_agent.workers.standby import plan
from meshcoord_agent.workers.standby.history import History, Seen, value_digests
from meshcoord_agent.workers.standby.plan import ImportRefusal


def record(module, within="", **settings):
    lists = {"set_by_imports": [], "changed": [], "path": {}}
    return {"module": module, "within": within, "settings": settings, **lists}


def constants(**values):
    return lambda name, value: values.get(name) == value


def uncertain(preloads):
    return {each.module: {*each.uncertain, *each.set_by_imports} for each in preloads}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def train(source, *arguments):
        (tmp_path / "train.py").write_text(source)
        return command.script(str(tmp_path / "train.py"), arguments)

    return train


@pytest.mark.parametrize(
    ("source", "modules"),
    [
        ("import b, json\nfrom a.x import Y", ["b", "a", "a.x", "a.x.Y"]),
        ("import a as z\ndef main(): z.Trainer()", ["a", "a.Trainer"]),
        ("if input(): import a; a.Trainer()\nimport b", ["b"]),
        ("def main(): import a\nif __name__ == '__main__': main()", ["a"]),
    ],
)
def test_the_source_gives_the_imports_that_are_sure_to_happen(train, source, modules):
    actions = Script(train(source), {}, ()).actions
    assert [preload.module for preload in certain_imports(actions)] == modules


def test_a_value_is_trusted_if_it_is_a_constant_or_that_rank_had_it_before():
    records = [record("a", FIXED="1", STABLE="2", RANDOM="3")]
    before = value_digests([[], [record("a", STABLE="2", RANDOM="4")]])
    assert uncertain(plan.from_worker(records, 1, constants(FIXED="1"), before)) == {
        "a": {"RANDOM"}
    }
    assert uncertain(plan.from_worker(records, 0, constants(), before))["a"] == {
        "FIXED",
        "STABLE",
        "RANDOM",
    }


def test_later_imports_must_not_depend_on_what_follows_a_refused_one():
    records = [record("a"), record("b"), record("c", LATE="1")]
    whole = plan.from_worker(records, 0, constants(LATE="1"), ())
    rest = plan.without(whole, {"b": ImportRefusal("no", writes=("EARLY_IN_B",))})
    assert uncertain(rest) == {"a": set(), "c": {"EARLY_IN_B", "LATE"}}


def test_what_a_refused_module_imports_takes_its_place():
    records = [record("a"), record("x", within="a"), record("b"), record("y", within="b")]
    rest = plan.without(plan.from_worker(records, 0, constants(), ()), {"b": ImportRefusal("no")})
    assert list(uncertain(rest)) == ["a", "y"]


def test_an_import_is_unsure_of_the_patches_that_may_precede_it(train):
    source = "import a, sys; a.load = 1; import b; sys.modules['c.d'] = None; sys.stderr = None"
    whole = plan.from_worker(map(record, ["a", "b", "a.lazy"]), 0, constants(), ())
    assert uncertain(plan.with_patches(whole, Script(train(source), {}, ()).actions)) == {
        "a": set(),
        "b": {"the script's patch of load"},
        "a.lazy": {"the script's patch of load", "the script's patch of c"},
    }


def test_a_plan_ends_at_its_fourth_refusal():
    whole = plan.from_worker(map(record, "abcdef"), 0, constants(), ())
    assert list(uncertain(plan.without(whole, dict.fromkeys("abce", ImportRefusal("no"))))) == ["d"]


def test_the_history_serves_only_the_same_script_and_arguments(train):
    History(train("import a", "--small")).save([[record("a", FIXED="1", TOKEN="secret")]])
    [preload] = plan.from_history(
        History(train("import a", "--small")).load().records, {("FIXED", "1")}
    )
    assert (preload.module, preload.settings, preload.uncertain) == (
        "a",
        {"FIXED": "1"},
        ("TOKEN",),
    )
    assert not History(train("import a", "--large")).load().records
    assert not History(train("import b", "--small")).load().records


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b'{"records": 1}', b'{"command": 1}'])
def test_a_damaged_history_is_no_history_and_is_written_anew(train, tmp_path, damage):
    history = History(train(""))
    history.save([[record("a")]])
    [file] = tmp_path.glob("cache/meshcoord/*/*")
    file.write_bytes(damage)
    assert history.load() == Seen()
    history.save([[record("a")]])
    assert history.load().records == [record("a")]


@pytest.mark.parametrize(
    ("value", "will_repeat"),
    [
        ("os.path.join(os.getcwd(), 'hf')", True),
        ("f\"/scratch/{os.environ['USER']}\"", True),
        ("str(time.time())", False),
        ("tempfile.mkdtemp()", False),
        ("os.environ['TORCHELASTIC_RESTART_COUNT']", False),
    ],
)
def test_a_value_that_is_worked_out_from_fixed_things_will_repeat(train, value, will_repeat):
    script = Script(train(f"import os\nplace = {value}\nos.environ['A'] = place"), {}, ())
    assert script.will_repeat("A", "anything") == will_repeat
