"""Variables that are set before an import take effect in a warm worker too."""

import pytest

from tests.e2e.warm_start.comparison import LIBRARY, PROOF, TORCH_IS_WARM, WARM, compare, was_warm

pytestmark = pytest.mark.frameworks(False)


@pytest.fixture(autouse=True)
def library(lab):
    lab.library("library", LIBRARY)


@pytest.mark.parametrize(
    ("setting", "warm"),
    [
        ("os.environ['FAVOURITE_COLOUR'] = 'red'", True),
        ("import settings", True),
        ("os.environ['UNREAD'] = os.getcwd()", True),
        ("os.environ['FAVOURITE_COLOUR'] = 'RED'.lower()", False),
    ],
)
def test_a_variable_set_before_the_import_takes_effect(lab, setting, warm):
    lab.write("settings.py", "import os; os.environ['FAVOURITE_COLOUR'] = 'red'")
    before = f"import os; print('once', os.environ.get('FAVOURITE_COLOUR'))\n{setting}\n"
    agent = compare(lab, lab.script(before + PROOF + "print(library.COLOUR)"))
    assert was_warm(lab) == warm
    assert agent.err.count("starting cold: the script may set FAVOURITE") == (not warm)


# Only running the script shows that this changes a variable.
TUNER = "import os\ndef tune(): getattr(os, 'environ')['FAVOURITE_COLOUR'] = 'red'"


def test_a_setting_that_was_not_foreseen_costs_one_rerun_and_no_restart(lab):
    lab.library("tuner", TUNER)
    script = lab.script("""
        import os, cues, tuner
        print("before the import")
        tuner.tune()
        import library
        cues.tell(colour=library.COLOUR)
        raise SystemExit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """)
    agent = lab.meshrun(*WARM, "--max-restarts", 1, script).exits(0)
    assert [facts["colour"] for facts in agent.facts] == ["red", "red"]
    assert agent.out.count("before the import") == 3
    assert agent.err.count("tuner changed FAVOURITE_COLOUR before library was imported") == 1


@pytest.mark.parametrize(
    ("imports", "preload"),
    [
        ("import big, library", "library"),
        ("import big.wrapper, library", "library"),
        ("import big.wrapper, library", "library,big.wrapper"),
    ],
)
def test_what_a_library_sets_as_it_is_imported_runs_no_line_twice(lab, imports, preload):
    lab.library("big/__init__", "")
    lab.library("big/wrapper", "import big.settings, library")
    lab.library("big/settings", "import os; os.environ['FAVOURITE_COLOUR'] = 'red'")
    if imports == "import big, library":
        lab.library("big/__init__", "import big.settings")
    script = lab.script(f"import os; os.mkdir('run')\n{imports}\n{PROOF}print(library.COLOUR)")
    agent = lab.meshrun("--preload", preload, script).exits(0)
    assert agent.out == "red\n"
    assert was_warm(lab)


@pytest.mark.frameworks(True)
def test_torch_gets_the_threads_that_an_earlier_library_asks_for(lab):
    lab.library("frugal", "import os; os.environ['OMP_NUM_THREADS'] = '1'")
    script = lab.script(f"""
        import os
        print("once")
        import frugal, torch
        print(torch.get_num_threads())
        {TORCH_IS_WARM}
    """)
    assert compare(lab, script, flags=()).out == "once\n1\n"


def test_a_package_that_came_with_a_preloaded_one_is_checked_too(lab):
    lab.library("big", "import library")
    lab.library("tuner", TUNER)
    script = lab.script("import tuner; tuner.tune(); import library; print(library.COLOUR)")
    assert compare(lab, script, flags=["--preload", "big"]).out == "red\n"


@pytest.mark.frameworks(True)
@pytest.mark.faults
def test_torch_honours_variables_that_python_or_compiled_code_reads_at_import(lab):
    script = lab.script(f"""
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        os.environ["PYTORCH_JIT"] = "0"
        import torch
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        import torch._dynamo
        jit = bool(torch.jit._state._enabled)
        print(torch.get_num_threads(), jit, torch._dynamo.config.disable)
        {TORCH_IS_WARM}
    """)
    assert compare(lab, script, flags=["--preload", "torch._dynamo"]).out == "1 False True\n"


def test_a_late_setting_that_was_not_foreseen_restarts_all_the_workers_for_free(lab):
    lab.library("tuner", TUNER)
    script = lab.script("""
        import cues, meshcoord, tuner
        with meshcoord.init(groups=False) as session:
            session.barrier()
            tuner.tune()
            import library
            session.barrier()
            cues.tell(colour=library.COLOUR, generation=session.generation)
    """)
    for agent in lab.serve() and lab.agents(*WARM, script):
        [facts] = agent.exits(0).facts
        assert (facts["colour"], facts["generation"]) == ("red", 1)
        assert agent.err.count("before library was imported, so the workers start again") == 1
