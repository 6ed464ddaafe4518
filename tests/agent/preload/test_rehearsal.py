import pytest

from meshcoord_agent.preload import command
from meshcoord_agent.preload.rehearsal import plan_rehearsal
from meshcoord_agent.preload.script import Script
from meshcoord_agent.preload.select import plan_preloads
from meshcoord_protocol.job import Runtime


@pytest.mark.parametrize(
    ("source", "tried"),
    [
        ("import quiet, torch", None),
        ("import os; os.environ.setdefault('A', '1'); import quiet, torch", None),
        ("print(); import torch, quiet", None),
        ("print(); import quiet, torch, later", ["quiet", "torch"]),
        ("import quiet; print(); import torch", ["quiet", "torch"]),
        ("import torch, setter, quiet", ["torch", "setter"]),
    ],
)
def test_imports_are_tried_only_if_a_line_might_run_twice(tmp_path, monkeypatch, source, tried):
    (libraries := tmp_path / "site-packages").mkdir()
    (libraries / "quiet.py").write_text("import os; assert os.environ['A'] == '1'")
    (libraries / "setter.py").write_text("import os; os.environ['A'] = '1'")
    monkeypatch.syspath_prepend(libraries)
    (tmp_path / "train.py").write_text(source)
    given = command.script(str(tmp_path / "train.py"), [])
    preloads = plan_preloads(given, Runtime.TORCH, {})
    rehearsal = plan_rehearsal(Script(given, {}, ["torch"]).actions, preloads)
    assert (rehearsal and [each.module for each in rehearsal.imports]) == tried
