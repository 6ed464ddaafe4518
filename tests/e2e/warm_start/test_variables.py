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
        ("os.environ['UNREAD'] = os.path.join('a', 'b')", True),
        ("os.environ['FAVOURITE_COLOUR'] = 'RED'.lower()", False),
    ],
)
def test_a_variable_set_before_the_import_takes_effect(lab, setting, warm):
    lab.write("settings.py", "import os; os.environ['FAVOURITE_COLOUR'] = 'red'")
    before = f"import os; print('once', os.environ.get('FAVOURITE_COLOUR'))\n{setting}\n"
    compare(lab, lab.script(before + PROOF + "print(library.COLOUR)"))
    assert was_warm(lab) == warm


# Only running the script shows that this changes a variable.
TUNER = "import os\ndef tune(): getattr(os, 'environ')['FAVOURITE_COLOUR'] = 'red'"


def test_a_setting_that_no_source_shows_runs_no_line_twice(lab):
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
    assert agent.out.count("before the import") == 2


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
    script = lab.script(f"print('once')\n{imports}\n{PROOF}print(library.COLOUR)")
    assert compare(lab, script, flags=("--preload", preload)).out == "once\nred\n"
    assert was_warm(lab)


@pytest.mark.frameworks(True)
@pytest.mark.faults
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


@pytest.mark.parametrize("where", ["the worker", "a fork"])
def test_a_late_setting_takes_effect_and_restarts_nothing(lab, where):
    lab.library("tuner", TUNER)
    script = lab.script(f"""
        import os, cues, meshcoord, tuner
        with meshcoord.init(groups=False) as session:
            session.barrier()
            if {where == "a fork"} and os.fork():
                os._exit(os.wait()[1])
            tuner.tune()
            import library
            cues.tell(colour=library.COLOUR, generation=session.generation)
            os._exit(0)
    """)
    [facts] = lab.meshrun(*WARM, script).exits(0).facts
    assert (facts["colour"], facts["generation"]) == ("red", 0)


def test_the_scripts_own_value_of_a_workers_variable_stays(lab):
    script = lab.script(f"import os; os.environ['RANK'] = '7'\n{PROOF}print(os.environ['RANK'])")
    assert (compare(lab, script).out, was_warm(lab)) == ("7\n", True)
