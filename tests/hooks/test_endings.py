"""How a script has ended, in every way of starting it. Only a failure is taken for one."""

import pytest

from tests.support.harness import needs_jax

STARTS = {
    "warm": [],
    "cold": ["--no-warm"],
    "wrapped": ["--runtime", "jax", "--no-python", "python"],
}
REMEMBERS = """
try:
    1 / 0
except Exception:
    sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
"""
# Each has the code with which Python exits.
ENDINGS = {
    "a return": (REMEMBERS, 0),
    "only last_value": ("sys.last_value = ValueError()", 0),
    "sys.exit(0)": (REMEMBERS + "try: sys.exit(0)\nfinally: print()", 0),
    "SystemExit": (REMEMBERS + "raise SystemExit", 0),
    "an exception": (REMEMBERS + "[][0]", 1),
    "through a finally": ("try: 1 / 0\nfinally: print()", 1),
    "through a with": ("with open(sys.argv[0]): 1 / 0", 1),
    "raised again": ("try: 1 / 0\nexcept Exception: raise", 1),
    "raised again by name": ("try: 1 / 0\nexcept Exception as error: raise error", 1),
    "not caught": ("try: 1 / 0\nexcept KeyError: pass", 1),
    "sys.exit(75)": ("sys.exit(75)", 75),
}


@pytest.mark.parametrize("way", [["train.py"], ["-m", "train"]], ids=" ".join)
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_code_is_known_before_the_exit_handlers_run(lab, ending, way):
    lines, code = ENDINGS[ending]
    lab.script(f"""import atexit, sys
from meshcoord_hooks import ending, startup
startup.in_new_python()
atexit.register(lambda: print("code", ending.exit_code))
{lines}""")
    assert lab.python(*way).exits(code).out.endswith(f"code {code}\n")


@needs_jax
@pytest.mark.faults
@pytest.mark.parametrize("start", [*STARTS, "alone"])
def test_under_jax_a_save_in_a_thread_and_every_exit_handler_outlast_an_exit(lab, start):
    script = lab.script("""
        import atexit, sys, threading, time, cues
        atexit.register(cues.give, "handler")
        import jax
        from meshcoord_hooks import startup
        startup.in_session(is_jax=True)
        threading.Thread(target=lambda: (time.sleep(3), cues.give("saved"))).start()
        sys.exit(75)
    """)
    (lab.python(script) if start == "alone" else lab.meshrun(*STARTS[start], script)).exits(75)
    assert all((lab.folder / name).exists() for name in ("saved", "handler"))


@needs_jax
@pytest.mark.parametrize("start", ["warm", "wrapped"])
def test_under_jax_a_script_that_succeeds_does_so_whatever_last_value_holds(lab, start):
    script = lab.script(f"import sys, jax; jax.distributed.initialize()\n{REMEMBERS}")
    assert "fail" not in lab.meshrun(*STARTS[start], script).exits(0).err


@needs_jax
@pytest.mark.faults
@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ("sys.excepthook = lambda *_: sys.exit(0); 1 / 0", 0),
        ("sys.excepthook = lambda *_: sys.exit(75); 1 / 0", 75),
        ("gc.freeze(); 1 / 0", 1),
        ("raise type('Stop', (KeyboardInterrupt,), {})", 1),
    ],
)
def test_under_jax_the_code_and_the_open_files_are_as_in_plain_python(lab, lines, code):
    script = lab.script(f"import gc, sys, jax\nlog = open('log', 'w'); log.write('kept')\n{lines}")
    lab.meshrun(script).exits(code)
    assert (lab.folder / "log").read_text() == "kept"


def test_a_fork_of_a_failed_script_runs_none_of_its_exit_handlers(lab):
    script = lab.script("""
        import atexit, multiprocessing, threading, time

        def later():
            time.sleep(0.2)
            (child := multiprocessing.get_context("fork").Process()).start(), child.join()

        atexit.register(print, "handler")
        threading.Thread(target=later).start()
        1 / 0
    """)
    assert lab.meshrun("--no-warm", script).exits(1).out == "handler\n"
