import sys
import textwrap
from types import SimpleNamespace

import pytest

from meshcoord_agent.warm.statements import END, STATEMENT, compile_with_marks


def first(event, source):
    """What a script has printed when it reaches that mark."""
    printed = []

    def audit(name):
        if name == event:
            raise SystemExit

    def fake_import(name, *_):
        return SimpleNamespace(audit=audit) if name == "sys" else __import__(name)

    names = vars(sys.modules["builtins"]) | {"print": printed.append, "__import__": fake_import}
    code = compile_with_marks(textwrap.dedent(source).encode(), "train.py", is_main=True)
    with pytest.raises(SystemExit):
        exec(code, {"__builtins__": names, "__name__": "__main__"})
    return printed


@pytest.mark.parametrize(
    "source",
    [
        "print(1)\nimport os\nprint(2)",
        "import os\nprint(1)\nimport re\nprint(2)\ndef late(): import json",
        "print(1)\ntry: import absent\nexcept ImportError: pass\nprint(2)",
        "print(1)\nif False:\n import os\nprint(2)",
        "if __name__ == '__main__':\n print(1)\n import os\n print(2)",
        "def main():\n print(1)\n import os\n print(2)\nif __name__ == '__main__':\n main()",
        "def main():\n print(1)\n import os\n print(2)\nexit(main())",
        "def main():\n print(1)\n import os\n print(2)\nraise SystemExit(main())",
        "print(1)\nimport os\ndef main():\n print(max(2, 2))\n import re\nmain()",
        "print(1)\nimport os\nfor _ in 'a':\n print(2)\n import re",
        "print(1)\nimport os\ntry:\n print(max(2, 2))\nexcept OSError:\n import traceback",
        "print(1)\nimport os\nprint(max(2, 2))\nif False:\n import re",
    ],
)
def test_the_opening_ends_with_the_last_import(source):
    assert first(END, source) == [1]


@pytest.mark.parametrize(
    "statement",
    [
        "x = os.getpid()",
        "def f(x=os.getpid()): pass",
        "@id\ndef f(): pass",
        "class A:\n if True: x = os.getpid()",
        "x = [os.getpid() for _ in 'a']",
        "if os.getpid(): pass",
        "if True: os.getpid()",
        "try: os.getpid()\nfinally: pass",
        "while False: pass",
        "x = os.path.realpath('latest')",
        "print(os.getpid())",
    ],
)
def test_a_statement_that_may_differ_by_worker_is_marked(statement):
    plain = """
        import os
        os.environ.get("A")
        NAMES, f = ["a", os.path.join("b", "c")], lambda: os.getpid()
        class Model(dict):
            @staticmethod
            def step(self, x: int = 1): return os.getpid()
        print(1)
    """
    assert first(STATEMENT, f"{textwrap.dedent(plain)}{statement}\nprint(2)") == [1]


def test_the_docstring_and_the_future_stay_first():
    names = {}
    source = b'"""Mine."""\nfrom __future__ import annotations\nx: absent = 1'
    exec(compile_with_marks(source, "train.py", is_main=True), names)
    assert (names["__doc__"], names["__annotations__"]) == ("Mine.", {"x": "absent"})
