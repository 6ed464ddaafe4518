"""CI's rule that only listed skips pass."""

import pytest

from tests.support.harness import ROOT


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("def test(): pytest.skip('this machine has no IPv6')", 0),
        ("def test(): pytest.skip('sshd is missing')", 1),
        ("pytest.importorskip('missing')", 2),
    ],
)
def test_a_skip_fails_unless_it_is_listed(lab, source, code):
    lab.write("test_it.py", f"import pytest\n{source}")
    env = {
        "TESTS_STRICT_SKIPS": "1",
        "PYTHONPATH": str(ROOT),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    ran = lab.python("-m", "pytest", "-p", "tests.support.skips", env=env).exits(code)
    assert ("doesn't list why" in ran.out) == bool(code)
